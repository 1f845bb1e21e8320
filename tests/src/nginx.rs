//! Real nginx, as one process in a scratch folder.

use std::{fs, path::Path, process::Command};

use crate::{process::Process, tools};

/// `server` is the inside of a `server` block. Its paths are relative to `dir`.
pub fn start(dir: &Path, server: &str) -> Process {
    let temporary = temporary_paths();
    let main = "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}";
    let config = dir.join("nginx.conf");
    fs::write(&config, format!("{main} http {{ access_log off; {temporary} server {{ {server} }} }}")).unwrap();
    let mut command = Command::new(tools::program("nginx"));
    Process::spawn("nginx", command.args(["-e", "stderr", "-p"]).arg(dir).arg("-c").arg(config)).unwrap()
}

pub(crate) fn temporary_paths() -> String {
    ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path tmp;")).concat()
}
