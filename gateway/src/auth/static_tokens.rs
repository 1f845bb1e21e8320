//! The token file, in kube-apiserver's form: `token,user,uid,"group1,group2"`.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, bail, ensure};

use super::{
    identity::Identity,
    token::{TokenDigest, digest},
};

/// Keyed by digest, so the time of a look-up says nothing about a token.
#[derive(Debug, Default)]
pub struct StaticTokens(pub HashMap<TokenDigest, Arc<Identity>>);

impl StaticTokens {
    /// Errors give a line number and never the line, which holds a secret.
    pub fn parse(text: &str) -> Result<Self> {
        let mut tokens = HashMap::new();
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            if line.starts_with('#') || line.chars().all(|c| matches!(c, ',' | '"' | ' ' | '\t')) {
                continue;
            }
            let Some((token, identity)) = parse_line(line).with_context(|| format!("line {number}"))? else { continue };
            if tokens.insert(digest(&token), Arc::new(identity.clone())).is_some_and(|earlier| *earlier != identity) {
                bail!("line {number}: an earlier line gives the same token to someone else");
            }
        }
        Ok(Self(tokens))
    }
}

/// `None` for a header row, which would otherwise make "token" a valid token.
fn parse_line(line: &str) -> Result<Option<(String, Identity)>> {
    ensure!(line.matches('"').count().is_multiple_of(2), "a quote is not closed");
    // To CSV, a quote that follows a space is part of the field.
    let line = line.split(',').map(str::trim).collect::<Vec<_>>().join(",");
    let mut reader = csv::ReaderBuilder::new().has_headers(false).trim(csv::Trim::All).from_reader(line.as_bytes());
    let record = reader.records().next().transpose()?.unwrap_or_default();
    let [token, user, uid, groups @ ..] = &record.iter().collect::<Vec<_>>()[..] else {
        bail!("it must be token,user,uid and optional \"groups\", separated by commas");
    };
    if token.eq_ignore_ascii_case("token") && ["user", "username", "name"].contains(&&*user.to_ascii_lowercase()) {
        return Ok(None);
    }
    ensure!(!token.is_empty() && !user.is_empty(), "the token or the user is empty");
    // Every byte that could not be decoded has become the same character, so two names could have become one.
    let fields = [("the token", token), ("the user name", user), ("the uid", uid)];
    for (what, text) in fields.into_iter().chain(groups.iter().map(|group| ("a group", group))) {
        ensure!(!text.contains(char::REPLACEMENT_CHARACTER), "{what} holds bytes that are not UTF-8");
    }
    ensure!(token.bytes().all(|byte| byte.is_ascii_graphic()), "the token holds a space or a non-ASCII character");
    // kube-apiserver would silently drop these columns, and so read the same file another way.
    ensure!(groups.iter().skip(1).all(|extra| extra.is_empty()), "several groups go in one quoted field: \"a,b\"");
    let groups = groups.iter().flat_map(|groups| groups.split(',')).filter(|group| !group.is_empty());
    Ok(Some(((*token).to_owned(), Identity::new(user, uid, groups.map(str::to_owned).collect()))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_files_as_people_type_them() {
        let expected = Identity::new("host", "7", vec!["a".into(), "b".into()]);
        for text in [
            "s3cret,host,7,\"a,b\"",
            "# hosts\n\n  s3cret , host , 7 , \"a, b\"  \n,,,\n",
            "Token,User,UID,Groups\n\"s3cret\",\"host\",\"7\",\"a,b\",,\n",
            "s3cret,host,7,\"a,b\"\ns3cret,host,7,\"a,b\"\n",
        ] {
            let tokens = StaticTokens::parse(text).unwrap().0;
            assert_eq!((tokens.len(), &*tokens[&digest("s3cret")]), (1, &expected), "{text}");
        }
    }

    #[test]
    fn names_the_line_and_the_fault_but_not_the_token() {
        for (text, expected) in [
            ("\ns3cret;host;7", "line 2: it must be token,user,uid"),
            ("s3cret,,7", "line 1: the token or the user is empty"),
            ("s3cret x,host,7", "line 1: the token holds a space"),
            ("s3cret\u{fffd},host,7", "line 1: the token holds bytes that are not UTF-8"),
            ("# caf\u{fffd}\ns3cret,ren\u{fffd},7", "line 2: the user name holds bytes that are not UTF-8"),
            ("s3cret,host,\u{fffd}", "line 1: the uid holds bytes that are not UTF-8"),
            ("s3cret,host,7,\"a,\u{fffd}\"", "line 1: a group holds bytes that are not UTF-8"),
            ("s3cret,host,7,a,b", "line 1: several groups"),
            ("s3cret,host,7,\"a", "line 1: a quote is not closed"),
            ("s3cret,host,7\ns3cret,other,8", "line 2: an earlier line"),
        ] {
            let error = format!("{:#}", StaticTokens::parse(text).unwrap_err());
            assert!(error.starts_with(expected) && !error.contains("s3cret"), "{error}");
        }
    }
}
