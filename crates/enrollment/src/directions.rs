//! Where hosts should connect, and whom they should trust there. The controller writes this, and agents follow it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use crate::{join_string, short_hash};

/// A fleet spreads its requests for new directions so that this many hosts ask in a second.
const HOSTS_PER_SECOND: u64 = 200;
const LONGEST_SPREAD_SECONDS: u64 = 600;

/// The CAs that are pinned, as DER. With none, the host's public ones count.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>", into = "Vec<String>")]
pub struct Trust(pub Vec<Vec<u8>>);

impl Trust {
    /// Stands among a host's fingerprints once it has seen its public CAs accept the gateway.
    pub const PUBLIC: &str = "public";

    pub fn fingerprints(&self) -> Vec<String> {
        self.0.iter().map(|der| short_hash(der)).collect()
    }

    pub fn pem(&self) -> Option<String> {
        join_string::pem(&self.0)
    }

    /// These, and then the others that are not among them.
    pub fn and(&self, others: &Self) -> Self {
        Self(self.0.iter().chain(others.0.iter().filter(|der| !self.0.contains(der))).cloned().collect())
    }
}

impl TryFrom<Vec<String>> for Trust {
    type Error = base64::DecodeError;

    fn try_from(all: Vec<String>) -> Result<Self, Self::Error> {
        all.iter().map(|text| BASE64_STANDARD.decode(text)).collect::<Result<_, _>>().map(Self)
    }
}

impl From<Trust> for Vec<String> {
    fn from(trust: Trust) -> Self {
        trust.0.iter().map(|der| BASE64_STANDARD.encode(der)).collect()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Directions {
    pub version: u32,
    pub endpoint: String,
    /// Earlier endpoints that are still served. Only a host that is on one of them moves.
    pub former: Vec<String>,
    pub authorities: Trust,
    /// The fingerprints of CAs that hosts should no longer trust.
    pub retired: Vec<String>,
    /// Whether the CA is being replaced. Every host then needs [`Self::authorities`], whatever it has trusted so far.
    pub is_changing: bool,
    /// Whether the change is from, or to, a certificate that hosts check against their public CAs.
    pub leaves_public: bool,
    pub goes_public: bool,
    /// Whether the change has come so far that the gateway serves with the new CA.
    pub serves_new: bool,
}

impl Directions {
    pub const VERSION: u32 = 1;
    /// The ConfigMap in `serval-system`, and its one key.
    pub const NAME: &str = "serval-directions";
    pub const KEY: &str = "directions";
    pub const PATH: &str = "/api/v1/namespaces/serval-system/configmaps/serval-directions";
    /// On the beacon's ServiceAccount, which reaches every host. Its value is an [`Self::announcement`].
    pub const LABEL: &str = "serval/directions";

    pub fn parse(text: &str) -> Result<Self> {
        let directions: Self = serde_json::from_str(text).context("the directions are malformed")?;
        let version = directions.version;
        ensure!(version == Self::VERSION, "the directions have the version {version}, which needs a newer Serval");
        Ok(directions)
    }

    pub fn text(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn hash(&self) -> String {
        short_hash(self.text().as_bytes())
    }

    /// A hash, and the seconds over which a fleet of this size spreads its requests.
    pub fn announcement(hash: &str, hosts: u64) -> String {
        format!("{hash}-{}", hosts / HOSTS_PER_SECOND)
    }

    pub fn read_announcement(label: &str) -> Option<(String, Duration)> {
        let (hash, seconds) = label.split_once('-')?;
        Some((hash.to_owned(), Duration::from_secs(seconds.parse::<u64>().ok()?.min(LONGEST_SPREAD_SECONDS))))
    }

    /// Whether two URLs are spellings of one endpoint.
    pub fn is_same(one: &str, other: &str) -> bool {
        let [one, other] = [one, other].map(|url| url.trim_end_matches('/').trim_end_matches(":443"));
        one.eq_ignore_ascii_case(other)
    }

    /// Whether hosts must now show that their public CAs alone accept the gateway.
    pub fn tries_public(&self) -> bool {
        self.goes_public && self.serves_new
    }

    pub fn is_former(&self, server: &str) -> bool {
        self.former.iter().any(|former| Self::is_same(former, server))
    }

    /// Where a host that is on `server` should be. One that was given an address of its own stays there.
    pub fn server_for<'a>(&'a self, server: &'a str) -> &'a str {
        if self.is_former(server) { self.endpoint.trim_end_matches('/') } else { server }
    }

    /// What a host that has `own` should trust. It keeps any CA that the cluster has never named.
    pub fn trust_for(&self, own: &Trust) -> Trust {
        let is_retired = |der: &Vec<u8>| self.retired.contains(&short_hash(der)) && !self.authorities.0.contains(der);
        if !self.is_changing && !own.0.iter().any(|der| is_retired(der) || self.authorities.0.contains(der)) {
            return own.clone();
        }
        Trust(own.0.iter().filter(|der| !is_retired(der)).cloned().collect()).and(&self.authorities)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a CA.
    fn trust(letters: &str) -> Trust {
        Trust(letters.bytes().map(|letter| vec![letter]).collect())
    }

    #[test]
    fn a_host_takes_up_new_cas_drops_retired_ones_and_keeps_its_own() {
        for (authorities, retired, is_changing, own, wanted) in [
            ("ab", "", true, "a", "ab"),
            ("ab", "", true, "", "ab"),
            ("ab", "a", true, "xa", "xab"),
            ("b", "a", false, "ab", "b"),
            ("b", "a", false, "xa", "xb"),
            ("b", "a", false, "x", "x"),
            ("b", "a", false, "", ""),
            ("", "ab", false, "ab", ""),
        ] {
            let (authorities, retired) = (trust(authorities), trust(retired).fingerprints());
            let directions = Directions { authorities, retired, is_changing, ..Directions::default() };
            assert_eq!(directions.trust_for(&trust(own)), trust(wanted), "{own:?} under {directions:?}");
        }
    }

    #[test]
    fn the_first_version_opens_whole_and_moves_only_hosts_on_a_former_endpoint() {
        let text = r#"{"version": 1, "endpoint": "https://b/", "former": ["https://A:443"], "authorities": ["YQ=="]}"#;
        let directions = Directions::parse(text).unwrap();
        assert_eq!(directions.authorities, trust("a"));
        let servers = ["https://a/", "https://a:8443", "https://a/path", "https://c"];
        assert_eq!(servers.map(|it| directions.server_for(it)), ["https://b", servers[1], servers[2], servers[3]]);
        assert!(Directions::parse(&text.replace(": 1", ": 2")).unwrap_err().to_string().contains("the version 2"));
    }
}
