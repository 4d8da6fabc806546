"""Rollout dumps as verl and the plugin write them, for the tests of ``inspect``."""

import json

MARKUP = '</script><script>document.title="ran"</script><img src=x onerror="document.title=1"><!-- \U0001f600'


def rows_of(step, uid, prompt, passes, text="text", **ext):
    for index in range(4):
        own = {"prefix_tokens": 0, "weight": float(index < 3), "passed": index < passes, **ext}
        values = {"input": f"system\nBe brief.\nuser\n{prompt}\nassistant\n", "output": f"{text} {index}", "gts": "7"}
        yield {**values, "score": float(index < passes), "step": step, "uid": f"{uid}_{index}_0", "ext": own}


def write(folder, step, *groups):
    folder.mkdir(exist_ok=True)
    (folder / f"{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for group in groups for row in group))


def small_run(folder):
    """Prompt A is hard in step 1, comes back from a prefix in step 2, and again in the next epoch."""
    prefix = {"bucket": "hard", "parent": "a_1_0_0", "prefix_tokens": 9, "prefix_chars": len(MARKUP)}
    write(folder, 1, rows_of(1, "a_1", f"A {MARKUP}", 1, f"{MARKUP}old"), rows_of(1, "b", "B", 0))
    write(folder, 2, rows_of(2, "c", f"A {MARKUP}", 2, f"{MARKUP}new", **prefix), rows_of(2, "d", "D", 4))
    write(folder, 10, rows_of(10, "e", f"A {MARKUP}", 3), rows_of(10, "pad0f", "", 0))
    (folder / "__replayed__").mkdir()
    (folder / "__replayed__" / "10.csv").write_text("uid,weight,age\na_1_0_0,1.0,9\nc_1_0,3.0,8\n")
    return folder


def long_episode(turns=40, cut_after=25):
    """Its text of about 16,000 tokens, in Qwen's template, and its ``ext`` field."""
    text, spans = "", []
    for turn in range(1, turns + 1):
        call = json.dumps({"name": "bash", "arguments": {"command": f"sed -n 1,24p src/part_{turn}.py"}})
        said = f"<think>\nThought {turn} \U0001f600: {'The fault may lie in the next file. ' * 8}\n</think>\n\n"
        said += f"<tool_call>\n{call}\n</tool_call>" if turn < turns else "The test passes now."
        spans.append([len(text), len(text := text + said)])
        lines = "".join(f"{line:3}    value_{line} = compute(part_{turn}, {line})  # a remark\n" for line in range(24))
        text += f"\nuser\n<tool_response>\n{lines}</tool_response>\nassistant\n" * (turn < turns)
    return text, {"turn_chars": spans, "tokens": 16_000, "prefix_tokens": 2500, "prefix_chars": spans[cut_after - 1][1]}
