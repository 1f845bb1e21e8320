//! `serval-agent join`. It can be repeated, after a success and after an interruption.

mod group;
mod install;
mod single;

use std::io::Read;

use anyhow::{Context, Result, ensure};
use serval_enrollment::{GroupString, JoinString};
use serval_net::Proxy;

use self::install::JoinAttempt;
use super::output::Output;
use crate::settings::JoinSettings;

pub async fn run(JoinSettings { string, proxy, address, timeout, on }: JoinSettings, out: &mut Output) -> Result<()> {
    let string = read(string)?;
    let attempt = |server: &str, authorities| {
        // It goes into the kubeconfig, since neither the service nor Felix has this shell's environment.
        let proxy = Proxy::choose(proxy.as_deref(), &server.parse().context("the join string's server")?)?.secret_url();
        anyhow::Ok(JoinAttempt { server: server.to_owned(), authorities, proxy, host: on.host, out })
    };
    if GroupString::is_meant(&string) {
        let join: GroupString = string.parse()?;
        let attempt = attempt(&join.server, join.authorities_pem())?;
        return group::run(&join.group, &join.token, attempt, &address, timeout).await;
    }
    let join: JoinString = string.parse()?;
    ensure!(address.is_empty(), "--address is for a group's string: give this host's addresses to `servalctl enroll`");
    single::run(&join, attempt(&join.server, join.authorities_pem())?).await
}

fn read(argument: String) -> Result<String> {
    if argument != "-" {
        return Ok(argument);
    }
    let mut bytes = Vec::new();
    // Twice the limit and more, for UTF-16.
    std::io::stdin()
        .take(3 * JoinString::MAX_BYTES as u64)
        .read_to_end(&mut bytes)
        .context("cannot read standard input")?;
    Ok(serval_files::decode(&bytes))
}
