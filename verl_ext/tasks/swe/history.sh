# shellcheck shell=bash
# Functions that leave a repository with its past alone. They need only bash, git, find and coreutils.
# A new git folder is fetched from the old one, so nothing else can come along: no branch, stash, reflog or loose object.

set -o pipefail
HOME=$(mktemp -d) || exit
scratch=$HOME
trap 'rm -rf "$scratch"' EXIT
printf '[safe]\ndirectory = *\n[core]\nlogAllRefUpdates = false\n[gc]\nauto = 0\n[maintenance]\nauto = false\n' >"$HOME/.gitconfig"
unset "${!GIT_@}" XDG_CONFIG_HOME
# With fixed dates, a replayed `git log` prints what it did the first time.
export HOME GIT_CONFIG_NOSYSTEM=1 GIT_LITERAL_PATHSPECS=1 GIT_{AUTHOR,COMMITTER}_{NAME=agent,EMAIL=agent@sandbox} \
    GIT_{AUTHOR,COMMITTER}_DATE='2000-01-01T00:00:00Z'

# The repositories below this folder, the innermost first, each ended by a NUL.
repositories() { find . -name .git -prune -printf '%h\0' | LC_ALL=C sort -rz; }

common_folder() { (cd "$1" && cd "$(git --git-dir=.git rev-parse --git-common-dir)" && pwd -P) 2>/dev/null; }

new_git_folder() {
    git init --quiet --template= "$1" || return
    # Inode numbers differ between sandboxes, which would make git read every file again.
    printf '[core]\ncheckStat = minimal\ntrustctime = false\n[user]\nname = agent\nemail = agent@sandbox\n' >>"$1/.git/config"
}

# fetch_past FROM TO: the last 50 commits, or as many as reach the latest tag, from which packages take their versions.
fetch_past() {
    local old=(git "--git-dir=$1/.git") new=(git "--git-dir=$2/.git") head branch tag tagged depth=0 source
    head=$("${old[@]}" rev-parse --quiet --verify 'HEAD^{commit}' 2>/dev/null) || return 0
    if tag=$("${old[@]}" describe --tags --abbrev=0 2>/dev/null) &&
        tagged=$("${old[@]}" rev-parse --quiet --verify "refs/tags/$tag^{commit}"); then
        depth=$("${old[@]}" rev-list --count "$tagged..HEAD") || depth=0
    fi
    source=$(cd "$1" && cd "$(git --git-dir=.git rev-parse --git-dir)" && pwd -P) || return
    for depth in $((depth < 50 ? 50 : depth + 1)) 1; do # a partial clone may lack older files
        new_git_folder "$2" || return
        "${new[@]}" -c fetch.unpackLimit=1 fetch --quiet --no-tags --update-shallow "--depth=$depth" \
            --upload-pack='git upload-pack' "$source" HEAD 2>/dev/null && break
        rm -rf "$2/.git"
    done
    [[ -d $2/.git ]] || return 0
    rm -f "$2/.git/FETCH_HEAD"
    if branch=$("${old[@]}" symbolic-ref --quiet HEAD); then
        "${new[@]}" symbolic-ref HEAD "$branch" && "${new[@]}" update-ref HEAD "$head" || return
    else
        "${new[@]}" update-ref --no-deref HEAD "$head" || return
    fi
    if [[ -n $tagged ]] && "${new[@]}" cat-file -e "$tagged" 2>/dev/null; then
        "${new[@]}" tag -a -m "$tag" "$tag" "$tagged" 2>/dev/null # anew, as the old one's message may be from later
    fi
    return 0
}

# collect_past OUT: changes nothing here. OUT/new gets the new git folders, and OUT/old lists what they replace.
collect_past() {
    local each common top
    top=$(common_folder .)
    mkdir -p "$1/new" && : >"$1/old" || return
    repositories | while IFS= read -r -d '' each; do
        common=$(common_folder "$each")
        if [[ $each != . && -n $top && $common == "$top" ]]; then
            printf '%s\0' "$each" >>"$1/old" # a worktree, which shows another commit of this repository
            continue
        fi
        printf '%s\0' "$each/.git" >>"$1/old"
        [[ $common != "$(pwd -P)"/* ]] || printf './%s\0' "${common#"$(pwd -P)"/}" >>"$1/old"
        fetch_past "$each" "$1/new/$each" || exit
    done
}

read_index() { (cd "$1" && git read-tree HEAD && { git update-index -q --refresh >/dev/null || true; }); }

# Whoever made the task may have run the fix and its tests here, and left their compiled forms behind.
remove_stale_caches() {
    local each name
    find . \( -name .git -o -name site-packages \) -prune -o -name .pytest_cache -prune -print0 -o \
        -path '*/__pycache__/*.pyc' -print0 | while IFS= read -r -d '' each; do
        name=${each##*/}
        name=${each%/__pycache__/*}/${name%%.*}.py
        [[ -e $name && $each -nt $name ]] || printf '%s\0' "$each"
    done | xargs -0 rm -rf --
}

# install_past OUT
install_past() {
    local each
    remove_stale_caches # a read-only folder may keep some
    xargs -0 rm -rf -- <"$1/old" || return
    (cd "$1/new" && repositories) | while IFS= read -r -d '' each; do
        [[ ! -d $each ]] || { mv "$1/new/$each/.git" "$each/.git" && read_index "$each"; } || exit
    done
}

# Makes the index the only commit.
commit_alone() {
    local commit
    commit=$(git commit-tree -m 'Initial state' "$(git write-tree)") && git update-ref HEAD "$commit" &&
        fetch_past . "$scratch/alone" && rm -rf .git && mv "$scratch/alone/.git" .git && read_index .
}

# hide PATH...: deletes them, with their compiled forms, and any history that holds them.
hide() {
    local path name each inside
    for path; do
        name=${path##*/}
        [[ ! -d $path || -L $path ]] || chmod -R u+rwX -- "$path"
        rm -rf -- "$path" || return
        [[ $path != *.py ]] || rm -f -- "${path}c" "${path%"$name"}__pycache__/${name%.py}".*.pyc || return
    done
    repositories | while IFS= read -r -d '' each; do
        inside=()
        for path; do
            [[ $path == /* || ./$path != "$each"/* ]] || { path=./$path && inside+=("${path#"$each"/}"); }
        done
        if ((${#inside[@]})) && [[ -n $(git -C "$each" rev-list -1 --full-history HEAD -- "${inside[@]}") ]]; then
            (cd "$each" && git rm --quiet -rf --cached --ignore-unmatch -- "${inside[@]}" && commit_alone) || exit
        fi
    done || return
    [[ -e .git ]] || { new_git_folder . && { git add --all --ignore-errors 2>/dev/null || true; } && commit_alone; }
}
