"""Headless Chromium, for the pages. scripts/dev_programs.sh installs it and its driver."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

FLAGS = [
    "--headless",
    "--window-size=1400,1000",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    # It talks to its driver through a pipe, and to nothing else.
    "--remote-debugging-pipe",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ^NOTFOUND",
]


class Browser:
    def __init__(self, profile):
        browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
        assert browser and driver, "The pages' tests need chromium and chromedriver. Run scripts/dev_programs.sh."
        options = webdriver.ChromeOptions()
        options.binary_location = browser
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        for flag in [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]:
            options.add_argument(flag)
        # Given a driver, Selenium does not start its manager, which downloads drivers and sends statistics.
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(driver))

    def open(self, page, view=""):
        self.driver.get("about:blank")
        self.driver.get(page.as_uri() + view)
        self.settle()

    def settle(self):
        """Until a page with a script shows the view that its address names."""
        script = "return !document.scripts.length || document.body.dataset.shown === location.hash"

        def is_ready(driver):
            self.check_console()
            return driver.execute_script(script)

        WebDriverWait(self.driver, 30, poll_frequency=0.02).until(is_ready)

    def check_console(self):
        messages = [each["message"] for each in self.driver.get_log("browser")]
        assert not messages, messages

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def click(self, selector):
        self.find(selector).click()
        self.settle()

    def type(self, selector, keys):
        self.find(selector).send_keys(keys)
        self.settle()

    def each(self, selector, expression):
        """A JavaScript expression of ``node``, for each match."""
        script = f"return [...document.querySelectorAll(arguments[0])].map((node) => {expression})"
        return self.driver.execute_script(script, selector)

    def texts(self, selector):
        return self.each(selector, "node.textContent")

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    @property
    def view(self):
        return self.driver.execute_script("return location.hash")
