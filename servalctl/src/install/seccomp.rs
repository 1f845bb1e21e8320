//! `servalctl seccomp`: a profile that lets the gateway use io_uring, and a way to put it on nodes.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, DaemonSetSpec},
    core::v1::{Container, HostPathVolumeSource, PodSpec, PodTemplateSpec, SecurityContext, Volume, VolumeMount},
};
use serde_json::{Value, json};
use serval_k8s::{
    kinds,
    object::{text_map, to_json},
};
use serval_plan::{names, resource::SeccompProfile, site::Site, workload};

const INSTALLER: &str = "serval-seccomp";
const FILE_NAME: &str = "serval.json";

/// What a network server on glibc or musl needs, and what the runtime calls between loading the profile and starting
/// it. A runtime skips the names that its architecture lacks.
const ALLOWED: [&str; 9] = [
    // The point of this profile.
    "io_uring_enter io_uring_register io_uring_setup",
    "accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg sendmmsg sendmsg \
     sendto setsockopt shutdown socketpair",
    "epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 inotify_add_watch \
     inotify_init1 inotify_rm_watch poll ppoll pselect6 select timerfd_create timerfd_gettime timerfd_settime",
    "access chdir close close_range dup dup2 dup3 faccessat faccessat2 fchdir fcntl fstat fstatfs getcwd getdents64 ioctl \
     lseek lstat newfstatat open openat openat2 pipe pipe2 pread64 read readlink readlinkat readv stat statfs statx write \
     writev",
    "brk madvise membarrier mmap mprotect mremap munmap",
    "arch_prctl execve exit exit_group futex get_robust_list getpriority prctl rseq sched_getaffinity \
     sched_setaffinity sched_yield set_robust_list set_tid_address setpriority",
    "kill restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack tgkill tkill",
    "clock_getres clock_gettime clock_nanosleep getcpu getrandom getrlimit getrusage gettimeofday nanosleep prlimit64 \
     setrlimit sysinfo time uname",
    "capget capset getegid geteuid getgid getgroups getpid getppid gettid getuid setgid setgroups setresgid setresuid \
     setuid",
];

/// The `CLONE_NEW*` flags.
const NEW_NAMESPACES: u32 = 0x7e02_0000;
/// Unix, IPv4, IPv6, and netlink, which glibc's resolver uses.
const SOCKET_FAMILIES: [u32; 4] = [1, 2, 10, 16];
const ENOSYS: u32 = 38;

/// The profile as JSON text. Whatever it does not list fails with ENOSYS, which makes a C library fall back.
pub fn profile() -> String {
    let allow = |names: Value, args: Value| json!({"action": "SCMP_ACT_ALLOW", "args": args, "names": names});
    let mut names: Vec<_> = ALLOWED.iter().flat_map(|group| group.split_whitespace()).collect();
    names.sort_unstable();
    let mut rules = vec![allow(json!(names), json!([]))];
    // Threads, but no namespaces. A filter cannot see the flags of clone3, so that is refused and glibc uses clone.
    let no_namespaces = json!([{"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": NEW_NAMESPACES, "valueTwo": 0}]);
    rules.push(allow(json!(["clone"]), no_namespaces));
    rules.extend(
        SOCKET_FAMILIES.map(|f| allow(json!(["socket"]), json!([{"index": 0, "op": "SCMP_CMP_EQ", "value": f}]))),
    );
    let mut profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": ENOSYS, "syscalls": rules});
    profile.sort_all_objects();
    format!("{profile:#}\n")
}

/// Writes the profile into `folder`. A container that starts meanwhile sees the old file or the new, never half of one.
pub fn install(folder: &Path, stay: bool) -> Result<()> {
    let (staged, path) = (folder.join(format!(".{FILE_NAME}.new")), folder.join(FILE_NAME));
    serval_cli::block_on(async {
        let stop = serval_cli::stop_signal()?;
        let written = fs::create_dir_all(folder).and_then(|()| fs::write(&staged, profile()));
        written
            .and_then(|()| fs::rename(&staged, &path))
            .with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("wrote {}", path.display());
        if stay {
            stop.await;
        }
        Ok(())
    })
}

/// It runs in Typha's namespace, which already admits pods that mount the node.
pub fn daemon_set(site: &Site, kubelet_root: &Path) -> Value {
    // The kubelet's folder is root's. Owning it is enough: no capability is needed.
    let security = SecurityContext {
        run_as_non_root: Some(false),
        run_as_user: Some(0),
        run_as_group: Some(0),
        ..workload::security_context(SeccompProfile::default())
    };
    let container = Container {
        name: INSTALLER.into(),
        image: Some(site.image.clone()),
        command: Some(["/usr/bin/servalctl", "seccomp", "install", "--stay", "/profiles"].map(String::from).into()),
        resources: Some(workload::requests("1m", "8Mi")),
        security_context: Some(security),
        volume_mounts: Some(vec![VolumeMount {
            name: "profiles".into(),
            mount_path: "/profiles".into(),
            ..Default::default()
        }]),
        ..Default::default()
    };
    // A folder of its own, so that it cannot touch other workloads' profiles.
    let folder = HostPathVolumeSource {
        path: kubelet_root.join("seccomp").join(names::GATEWAY).display().to_string(),
        type_: Some("DirectoryOrCreate".into()),
    };
    let pod = PodSpec {
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        node_selector: text_map([workload::LINUX]),
        tolerations: Some(vec![workload::toleration(None, None)]),
        image_pull_secrets: workload::pull_secrets(&site.image_pull_secrets),
        containers: vec![container],
        volumes: Some(vec![Volume { name: "profiles".into(), host_path: Some(folder), ..Default::default() }]),
        ..Default::default()
    };
    let spec = DaemonSetSpec {
        selector: workload::selector(INSTALLER),
        template: PodTemplateSpec { metadata: Some(workload::metadata(INSTALLER)), spec: Some(pod) },
        ..Default::default()
    };
    let daemon_set = DaemonSet { metadata: workload::metadata(INSTALLER), spec: Some(spec), status: None };
    to_json(&kinds::DAEMON_SET.within(&site.typha_namespace, INSTALLER).object(&daemon_set))
}
