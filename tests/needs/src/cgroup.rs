//! Where a test can make a cgroup with a memory limit. The harness includes this file too.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

/// The nearest cgroup at or above this process's own whose children can have a memory limit, if it may be changed.
pub fn parent() -> Option<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = |marker: &str| memberships.lines().find_map(|line| Some(line.split_once(marker)?.1));
    let parent = match own(":memory:/") {
        Some(version_1) => Path::new("/sys/fs/cgroup/memory").join(version_1),
        None => {
            let delegates = |dir: &&Path| {
                fs::read_to_string(dir.join("cgroup.subtree_control")).is_ok_and(|names| names.contains("memory"))
            };
            Path::new("/sys/fs/cgroup").join(own("0::/")?).ancestors().find(delegates)?.to_owned()
        }
    };
    File::options().write(true).open(parent.join("cgroup.procs")).is_ok().then_some(parent)
}
