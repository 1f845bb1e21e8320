//! `serval1.<head>.<CAs>.<token>.<checksum>`: one word that needs no quoting.

use std::{fmt, str::FromStr};

use anyhow::{Context, Error, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};

const PREFIX: &str = "serval1.";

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

impl JoinString {
    /// Far more than the most CAs and a token take, and less than Linux allows one argument.
    pub const MAX_BYTES: usize = 64 * 1024;
    pub const MAX_AUTHORITIES: usize = 8;

    pub fn authorities_pem(&self) -> Option<String> {
        let block = |der: &Vec<u8>| {
            let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
            format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
        };
        (!self.authorities.is_empty()).then(|| self.authorities.iter().map(block).collect())
    }

    fn decode(fields: &str) -> Option<Self> {
        let (head, rest) = fields.split_once('.')?;
        let (authorities, token) = rest.split_once('.')?;
        let (server, host, expires) = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(head).ok()?).ok()?;
        let authorities = authorities.split_terminator(':').map(|der| BASE64_URL_SAFE_NO_PAD.decode(der).ok());
        Some(Self { server, host, expires, authorities: authorities.collect::<Option<_>>()?, token: token.to_owned() })
    }
}

/// Against slips, not against forgery.
fn checksum(fields: &str) -> String {
    hex::encode(&digest(&SHA256, fields.as_bytes()).as_ref()[..4])
}

impl fmt::Display for JoinString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let head = BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!([self.server, self.host, self.expires]).to_string());
        let authorities: Vec<_> = self.authorities.iter().map(|der| BASE64_URL_SAFE_NO_PAD.encode(der)).collect();
        let fields = format!("{head}.{}.{}", authorities.join(":"), self.token);
        write!(f, "{PREFIX}{fields}.{}", checksum(&fields))
    }
}

/// Takes the string as mail and chat deliver it: wrapped, indented or in quotes. No error repeats any of it.
impl FromStr for JoinString {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(text.len() <= Self::MAX_BYTES, "the join string is mistyped: it is over {} bytes", Self::MAX_BYTES);
        let word: String = text.chars().filter(|c| c.is_ascii_alphanumeric() || "-_.:".contains(*c)).collect();
        let (_, rest) = word.split_once(PREFIX).with_context(|| {
            format!("the join string is mistyped: it must start with {PREFIX:?}, as `servalctl enroll` prints it")
        })?;
        ensure!(!rest.contains(PREFIX), "there are several join strings: give only this host's");
        let checked = rest.rsplit_once('.').filter(|(fields, sum)| checksum(fields) == *sum);
        checked
            .and_then(|(fields, _)| Self::decode(fields))
            .context("the join string is mistyped or cut short: its checksum is wrong; copy all of it again")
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
