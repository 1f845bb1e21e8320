//! Which servers go past the proxy, by the rules of Go's `httpproxy`.

use std::net::IpAddr;

use ipnet::IpNet;

/// `list` is the value of `NO_PROXY`. Loopback needs no entry.
pub fn covers(list: &str, host: &str, port: u16) -> bool {
    let host = host.trim_matches(['[', ']']);
    let ip = host.parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
    if host == "localhost" || ip.is_some_and(|ip| ip.is_loopback()) {
        return true;
    }
    let (host, port) = (host.to_ascii_lowercase(), port.to_string());
    list.to_lowercase().split(',').map(str::trim).any(|entry| {
        if let Ok(range) = entry.parse::<IpNet>() {
            return ip.is_some_and(|ip| range.contains(&ip));
        }
        let (pattern, wanted_port) = split_port(entry).unwrap_or((entry, ""));
        let is_named = match (ip, pattern.parse::<IpAddr>()) {
            (Some(ip), Ok(named)) => ip == named.to_canonical(),
            (None, Err(_)) => is_in_domain(&host, pattern),
            _ => false,
        };
        entry == "*" || is_named && (wanted_port.is_empty() || wanted_port == port)
    })
}

/// `example.com` covers itself and all below it. With `.` or `*.` before it, it covers only those below.
fn is_in_domain(host: &str, pattern: &str) -> bool {
    match pattern.strip_prefix("*.").or(pattern.strip_prefix('.')) {
        Some(domain) => host.ends_with(&format!(".{domain}")),
        None => !pattern.is_empty() && (host == pattern || host.ends_with(&format!(".{pattern}"))),
    }
}

fn split_port(entry: &str) -> Option<(&str, &str)> {
    let (host, port) = entry.rsplit_once(':')?;
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    Some((bracketed.or((!host.contains(':')).then_some(host))?, port))
}
