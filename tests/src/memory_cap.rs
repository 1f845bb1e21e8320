//! A real limit on the memory of a process that a test starts, as a container has.

#[path = "../needs/src/cgroup.rs"]
mod cgroup;

use std::{fs, path::PathBuf};

/// A cgroup of version 1 or 2. Drop it after the processes in it have ended.
pub struct MemoryCap {
    dir: PathBuf,
}

impl MemoryCap {
    pub fn new(bytes: u64) -> Self {
        let parent = cgroup::parent().expect("no cgroup with a memory limit can be made");
        let cap = Self { dir: tempfile::Builder::new().prefix("serval-test-").tempdir_in(parent).unwrap().keep() };
        let write = |file: &str, value: u64| fs::write(cap.dir.join(file), value.to_string());
        write("memory.max", bytes).or_else(|_| write("memory.limit_in_bytes", bytes)).unwrap();
        // Swap would hide an excess. A kernel that does not account for it has neither file.
        let _ = write("memory.swap.max", 0).or_else(|_| write("memory.memsw.limit_in_bytes", bytes));
        // Version 2 always counts socket buffers. Version 1 counts them apart, and only once they have a limit.
        let _ = write("memory.kmem.tcp.limit_in_bytes", bytes);
        cap
    }

    /// A shell command that moves its own process into the cgroup.
    pub fn entering(&self) -> String {
        format!("echo $$ >'{}/cgroup.procs'", self.dir.display())
    }

    /// The most memory that was in use, socket buffers included. It is 0 on a kernel that does not say.
    pub fn peak(&self) -> u64 {
        let read = |file| fs::read_to_string(self.dir.join(file)).ok()?.trim().parse::<u64>().ok();
        ["memory.peak", "memory.max_usage_in_bytes", "memory.kmem.tcp.max_usage_in_bytes"]
            .into_iter()
            .filter_map(read)
            .sum()
    }
}

impl Drop for MemoryCap {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.dir);
    }
}
