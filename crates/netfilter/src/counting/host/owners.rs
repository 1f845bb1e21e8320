//! Names the user and the systemd unit of a socket.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::DirEntryExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use serval_flows::FlowOwner;

/// Where the unified hierarchy is, on a host that has only that one and on one that has both.
const CGROUP_ROOTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
const UNIT_KINDS: [&str; 3] = [".service", ".scope", ".socket"];
/// A socket in a further cgroup has no unit.
const MAX_CGROUPS: usize = 4096;
/// With more, all are looked up again.
const MAX_OWNERS: usize = 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct SocketOwner {
    pub user: Option<u32>,
    /// The number of its folder's inode. Linux gives it from 5.8 on.
    pub cgroup: Option<u64>,
}

#[derive(Debug, Default)]
pub struct OwnerNames {
    named: HashMap<SocketOwner, Option<Arc<FlowOwner>>>,
    /// Read at most once in a reading.
    units: Option<HashMap<u64, Arc<str>>>,
}

/// The innermost unit of each cgroup that is in one.
fn units(root: &Path) -> HashMap<u64, Arc<str>> {
    let mut units = HashMap::new();
    let mut waiting: Vec<(PathBuf, Option<Arc<str>>)> = vec![(root.to_owned(), None)];
    for _ in 0..MAX_CGROUPS {
        let Some((folder, outer)) = waiting.pop() else { break };
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).take(MAX_CGROUPS) {
            let name = entry.file_name().to_string_lossy().into_owned();
            let unit =
                if UNIT_KINDS.iter().any(|kind| name.ends_with(kind)) { Some(name.into()) } else { outer.clone() };
            units.extend(unit.clone().map(|unit| (entry.ino(), unit)));
            waiting.push((entry.path(), unit));
        }
    }
    units
}

/// Only local users have a name, since asking a directory service could block.
pub fn user_name(user: u32) -> String {
    let number = user.to_string();
    let users = fs::read("/etc/passwd").unwrap_or_default();
    let users = String::from_utf8_lossy(&users);
    let line = users.lines().find(|line| line.split(':').nth(2) == Some(&number));
    line.and_then(|line| line.split(':').next()).map_or(number, str::to_owned)
}

impl OwnerNames {
    pub fn end_reading(&mut self) {
        self.units = None;
        if self.named.len() > MAX_OWNERS {
            self.named.clear();
        }
    }

    pub fn name(&mut self, owner: SocketOwner) -> Option<Arc<FlowOwner>> {
        let named = self.named.entry(owner).or_insert_with(|| {
            let root = CGROUP_ROOTS.into_iter().map(Path::new).find(|root| root.join("cgroup.controllers").exists());
            let unit = owner.cgroup.zip(root).and_then(|(cgroup, root)| {
                self.units.get_or_insert_with(|| units(root)).get(&cgroup).map(|unit| unit.to_string())
            });
            let user = owner.user.map(user_name);
            (unit.is_some() || user.is_some()).then(|| Arc::new(FlowOwner { unit, user }))
        });
        named.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_cgroup_is_of_the_innermost_unit_around_it() {
        let root = tempfile::TempDir::new().unwrap();
        let folders = ["system.slice", "system.slice/db.service/workers", "user@1.service/app.slice/job.scope"];
        let inodes = folders.map(|folder| {
            fs::create_dir_all(root.path().join(folder)).unwrap();
            fs::metadata(root.path().join(folder)).unwrap().ino()
        });
        let units = units(root.path());
        assert_eq!(
            inodes.map(|inode| units.get(&inode).map(|unit| &**unit)),
            [None, Some("db.service"), Some("job.scope")]
        );
    }
}
