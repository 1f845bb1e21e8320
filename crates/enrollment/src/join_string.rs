//! `serval1.<head>.<CAs>.<token>.<checksum>`: one word that needs no quoting. A group's starts with `serval-group1`.

use std::{fmt, str::FromStr};

use anyhow::{Context, Error, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use pem::{EncodeConfig, LineEnding, Pem};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const PREFIX: &str = "serval1.";
const GROUP_PREFIX: &str = "serval-group1.";

#[derive(Clone, PartialEq)]
pub struct JoinString {
    pub server: String,
    pub host: String,
    /// In seconds since 1970.
    pub expires: i64,
    /// The only CAs that may vouch for the server, as DER. With none, the host's own are used.
    pub authorities: Vec<Vec<u8>>,
    /// It finds and opens the host's envelope.
    pub token: String,
}

/// The string of a group, which any number of machines can join with.
#[derive(Clone, PartialEq)]
pub struct GroupString {
    pub server: String,
    pub group: String,
    /// As in [`JoinString`].
    pub authorities: Vec<Vec<u8>>,
    /// It may create the group's claims, and nothing else.
    pub token: String,
}

impl JoinString {
    /// Far more than the most CAs and a token take, and less than Linux allows one argument.
    pub const MAX_BYTES: usize = 64 * 1024;
    pub const MAX_AUTHORITIES: usize = 8;

    pub fn authorities_pem(&self) -> Option<String> {
        pem(&self.authorities)
    }
}

impl GroupString {
    /// Whether `text` is meant to be a group's string, and not one host's.
    pub fn is_meant(text: &str) -> bool {
        word(text).contains(GROUP_PREFIX)
    }

    pub fn authorities_pem(&self) -> Option<String> {
        pem(&self.authorities)
    }
}

pub(crate) fn pem(authorities: &[Vec<u8>]) -> Option<String> {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    let block = |der: &Vec<u8>| pem::encode_config(&Pem::new("CERTIFICATE", &der[..]), config);
    (!authorities.is_empty()).then(|| authorities.iter().map(block).collect())
}

/// Against slips, not against forgery.
fn checksum(fields: &str) -> String {
    hex::encode(&digest(&SHA256, fields.as_bytes()).as_ref()[..4])
}

fn write(f: &mut fmt::Formatter<'_>, prefix: &str, head: Value, authorities: &[Vec<u8>], token: &str) -> fmt::Result {
    let head = BASE64_URL_SAFE_NO_PAD.encode(head.to_string());
    let authorities: Vec<_> = authorities.iter().map(|der| BASE64_URL_SAFE_NO_PAD.encode(der)).collect();
    let fields = format!("{head}.{}.{token}", authorities.join(":"));
    write!(f, "{prefix}{fields}.{}", checksum(&fields))
}

/// The string without what mail and chat add to it: wrapping, indentation and quotes.
fn word(text: &str) -> String {
    text.chars().filter(|c| c.is_ascii_alphanumeric() || "-_.:".contains(*c)).collect()
}

/// Returns the head, the CAs and the token. No error repeats any of the string.
fn read<H: DeserializeOwned>(text: &str, prefix: &str) -> Result<(H, Vec<Vec<u8>>, String)> {
    let most = JoinString::MAX_BYTES;
    ensure!(text.len() <= most, "the join string is mistyped: it is over {most} bytes");
    let word = word(text);
    let (_, rest) = word.split_once(prefix).with_context(|| {
        format!(
            "the join string is mistyped: it must start with {PREFIX:?} or {GROUP_PREFIX:?}, as `servalctl` prints it"
        )
    })?;
    ensure!(!rest.contains(prefix), "there are several join strings: give only this host's");
    let decode = |fields: &str| {
        let (head, rest) = fields.split_once('.')?;
        let (authorities, token) = rest.split_once('.')?;
        let head = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(head).ok()?).ok()?;
        let authorities = authorities.split_terminator(':').map(|der| BASE64_URL_SAFE_NO_PAD.decode(der).ok());
        Some((head, authorities.collect::<Option<_>>()?, token.to_owned()))
    };
    let checked = rest.rsplit_once('.').filter(|(fields, sum)| checksum(fields) == *sum);
    checked
        .and_then(|(fields, _)| decode(fields))
        .context("the join string is mistyped or cut short: its checksum is wrong; copy all of it again")
}

impl fmt::Display for JoinString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write(f, PREFIX, json!([self.server, self.host, self.expires]), &self.authorities, &self.token)
    }
}

impl fmt::Display for GroupString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write(f, GROUP_PREFIX, json!([self.server, self.group]), &self.authorities, &self.token)
    }
}

impl FromStr for JoinString {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let ((server, host, expires), authorities, token) = read(text, PREFIX)?;
        Ok(Self { server, host, expires, authorities, token })
    }
}

impl FromStr for GroupString {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let ((server, group), authorities, token) = read(text, GROUP_PREFIX)?;
        Ok(Self { server, group, authorities, token })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example(authorities: Vec<Vec<u8>>) -> JoinString {
        JoinString {
            server: "https://[::1]:1".into(),
            host: "a".into(),
            expires: 1,
            authorities,
            token: "x.y-_.z".into(),
        }
    }

    #[test]
    fn it_survives_being_passed_around() {
        for original in [example(vec![]), example(vec![vec![0xff; 100], vec![1]])] {
            let text = original.to_string();
            let (left, right) = text.split_at(30);
            for form in [
                text.clone(),
                format!("\u{feff}\u{201c}{text}\u{201d}\r\n"),
                format!("> {left}\r\n> \u{200b}{right}"),
                format!("a,{text}"),
                format!("serval-agent join '{text}'"),
            ] {
                assert!(form.parse::<JoinString>().unwrap() == original, "{form}");
            }
        }
    }

    #[test]
    fn a_groups_string_is_told_from_a_hosts() {
        let stored = "serval-group1.WyJodHRwczovL2EiLCJ3ZWIiXQ.AQ.x.y.z.CHECK"
            .replace("CHECK", &checksum("WyJodHRwczovL2EiLCJ3ZWIiXQ.AQ.x.y.z"));
        let group = GroupString {
            server: "https://a".into(),
            group: "web".into(),
            authorities: vec![vec![1]],
            token: "x.y.z".into(),
        };
        assert!(format!("'{stored}'\r\n").parse::<GroupString>().unwrap() == group && group.to_string() == stored);
        assert!(GroupString::is_meant(&stored.replace('-', "-\n")) && stored.parse::<JoinString>().is_err());
        assert!(!GroupString::is_meant(&example(vec![]).to_string()));
    }

    #[test]
    fn every_slip_is_called_one() {
        let text = example(vec![vec![7; 20]]).to_string();
        for at in 0..text.len() {
            let other = if text.as_bytes()[at] == b'A' { "B" } else { "A" };
            for slip in [text[..at].to_owned(), format!("{}{other}{}", &text[..at], &text[at + 1..])] {
                assert!(slip.parse::<JoinString>().err().unwrap().to_string().contains("mistyped"), "{slip}");
            }
        }
        assert!(text.repeat(2).parse::<JoinString>().err().unwrap().to_string().contains("several"));
    }
}
