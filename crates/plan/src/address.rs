//! The hosts, ports and URLs that a NonClusterHost holds.

use std::net::{IpAddr, Ipv6Addr};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    /// A lower-case DNS name, or an IP address in canonical form without brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Parses `host:port`, or `host` alone where there is a default port.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !authority.ends_with(']') => {
                (host, port.parse().ok().filter(|number| *number != 0 && !port.starts_with('+'))?)
            }
            _ => (authority, default_port?),
        };
        let host = match host.strip_prefix('[') {
            Some(bracketed) => bracketed.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?.to_string(),
            None if host.bytes().all(|b| b.is_ascii_digit() || b == b'.') => host.parse::<IpAddr>().ok()?.to_string(),
            None => Some(host.to_ascii_lowercase()).filter(|name| is_dns_name(name))?,
        };
        Some(Self { host, port })
    }

    /// Parses `https://host[:port]`.
    pub fn of_endpoint(endpoint: &str) -> Option<Self> {
        let authority = endpoint.strip_prefix("https://")?;
        Self::parse(authority.strip_suffix('/').unwrap_or(authority), Some(443))
    }

    /// Parses `http[s]://host[:port][/path]`.
    pub fn of_url(url: &str) -> Option<Self> {
        let (rest, port) = match url.split_once("://")? {
            ("https", rest) => (rest, 443),
            ("http", rest) => (rest, 80),
            _ => return None,
        };
        Self::parse(rest.split('/').next()?, Some(port))
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

/// Whether Kubernetes takes this as a name, and so whether it is safe in a URL or a selector.
pub fn is_dns_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_come_out_as_a_certificate_names_them() {
        for (endpoint, host, port) in [
            ("https://Hosts.Example.com", "hosts.example.com", 443),
            ("https://192.0.2.1:8443/", "192.0.2.1", 8443),
            ("https://[2001:DB8:0::1]", "2001:db8::1", 443),
            ("https://[2001:db8::1]:1", "2001:db8::1", 1),
        ] {
            assert_eq!(Address::of_endpoint(endpoint), Some(Address { host: host.into(), port }));
        }
    }

    #[test]
    fn malformed_endpoints_are_refused() {
        for rest in ["", "a b", "a:0", "a:65536", "a:+1", "a:", "a/b", "u@a", "a..b", "-a", "999.1.1.1", "::1", "[a]"] {
            assert_eq!(Address::of_endpoint(&format!("https://{rest}")), None, "{rest}");
        }
        assert_eq!(Address::of_endpoint("http://a"), None);
        assert_eq!(Address::parse("a", None), None);
    }
}
