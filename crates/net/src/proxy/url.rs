//! A proxy's URL, read as Go's `net/url` reads it. No error repeats any of it, since any part may be a password.

use std::{fmt, net::Ipv6Addr};

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};

const UNESCAPED: &str = "its user or password holds a character that must be percent-encoded, such as %23 for #";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
    Socks5,
}

#[derive(Clone)]
pub struct ProxyUrl {
    pub scheme: Scheme,
    /// Without brackets.
    pub host: String,
    pub port: u16,
    /// The user and the password.
    pub credentials: Option<(Vec<u8>, Vec<u8>)>,
}

impl ProxyUrl {
    pub fn parse(text: &str) -> Result<Self> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let (scheme, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (Scheme::Http, 80),
            "https" => (Scheme::Https, 443),
            "socks5" | "socks5h" => (Scheme::Socks5, 1080),
            _ => bail!("it must start with http://, https:// or socks5://"),
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // Go would take the user for the host, and the start of the password for the port.
        ensure!(!path.contains('@'), UNESCAPED);
        let (credentials, address) = match authority.rsplit_once('@') {
            Some((userinfo, address)) => (Some(credentials(userinfo)?), address),
            None => (None, authority),
        };
        let (host, port) = address.rsplit_once(':').filter(|_| !address.ends_with(']')).unwrap_or((address, ""));
        let port = match port {
            "" => default_port,
            _ => {
                port.parse().ok().filter(|_| !port.starts_with('+')).context("its port is not a number up to 65535")?
            }
        };
        let is_name =
            !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = bracketed.filter(|host| host.parse::<Ipv6Addr>().is_ok()).or(is_name.then_some(host));
        let host = host.context("its host is not a DNS name, an IPv4 address or an IPv6 address in brackets")?;
        Ok(Self { scheme, host: host.to_owned(), port, credentials })
    }

    pub fn secret_text(&self) -> String {
        let userinfo = self.credentials.as_ref().map(|(user, password)| {
            format!("{}:{}@", percent_encode(user, NON_ALPHANUMERIC), percent_encode(password, NON_ALPHANUMERIC))
        });
        let scheme = format!("{:?}", self.scheme).to_ascii_lowercase();
        let host = if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() };
        format!("{scheme}://{}{host}:{}", userinfo.unwrap_or_default(), self.port)
    }
}

impl fmt::Debug for ProxyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Self { credentials: None, ..self.clone() }.secret_text())
    }
}

fn credentials(userinfo: &str) -> Result<(Vec<u8>, Vec<u8>)> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:~!$&'()*+,;=%@".contains(&byte);
    let is_escape = |after: &str| after.as_bytes().get(..2).is_some_and(|pair| pair.iter().all(u8::is_ascii_hexdigit));
    ensure!(userinfo.bytes().all(is_allowed) && userinfo.split('%').skip(1).all(is_escape), UNESCAPED);
    let (user, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
    Ok((percent_decode_str(user).collect(), percent_decode_str(password).collect()))
}
