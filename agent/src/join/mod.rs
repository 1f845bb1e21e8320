//! `serval-agent join`. It can be repeated, after a success and after an interruption.

mod group;
mod install;
mod single;

use std::io::Read;

use anyhow::{Context, Result, ensure};
use hyper_util::client::proxy::matcher::Matcher;
use serval_enrollment::{GroupString, JoinString};

use self::install::Entrance;
use crate::settings::Join;

pub async fn run(Join { string, proxy, address, timeout, on }: Join) -> Result<()> {
    let string = read(string)?;
    let entrance = |server: &str, authorities| Entrance {
        server: server.to_owned(),
        authorities,
        proxy: proxy.or_else(|| proxy_from_environment(server)),
    };
    if GroupString::is_meant(&string) {
        let join: GroupString = string.parse()?;
        return group::run(&join, &entrance(&join.server, join.authorities_pem()), on.host, &address, timeout).await;
    }
    let join: JoinString = string.parse()?;
    ensure!(address.is_empty(), "--address is for a group's string: give this host's addresses to `servalctl enroll`");
    single::run(&join, &entrance(&join.server, join.authorities_pem()), &on.host).await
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

/// The variable as it stands, with any password. Neither the service nor Felix has this shell's environment.
fn proxy_from_environment(server: &str) -> Option<String> {
    Matcher::from_env().intercept(&server.parse().ok()?)?;
    let values = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"].map(std::env::var);
    let url = values.into_iter().flatten().find(|url| !url.is_empty())?;
    Some(if url.contains("://") { url } else { format!("http://{url}") })
}
