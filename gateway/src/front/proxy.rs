//! The API proxy. Every request runs as its caller.

use std::net::IpAddr;

use anyhow::anyhow;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, Uri, Version, header};
use hyper::body::Incoming;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serval_net::tunnel::PROOF_HEADER;

use super::{
    failure::HttpFailure,
    upload::{Forwarded, Upload},
};
use crate::{
    auth::Identity,
    backend::{Backend, CallersToken},
};

const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// What would speak for the caller's identity or address, and what the gateway sets or answers itself.
const OURS_TO_SET: [&str; 8] =
    ["authorization", PROOF_HEADER, "host", "expect", "content-length", "forwarded", "x-real-ip", "audit-id"];
const OURS_BY_PREFIX: [&str; 3] = ["x-remote-", "x-forwarded-", "sec-websocket-"];
const ESCAPED_IN_A_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

pub struct ApiProxy {
    pub upload: Upload,
    pub allowed_extras: Vec<String>,
}

impl ApiProxy {
    /// A request runs as its caller by impersonation, or else with the caller's own `token`. That is for groups'
    /// strings, so that the gateway has no right to act as a group.
    fn headers_for(&self, identity: &Identity, token: Option<&str>) -> Result<HeaderMap, HttpFailure> {
        if identity.is_master() {
            let message =
                format!("User {:?} is in system:masters, which the gateway never impersonates", identity.name);
            return Err(HttpFailure::new(StatusCode::FORBIDDEN, message));
        }
        let mut headers = HeaderMap::new();
        match token {
            None => self.impersonate(identity, &mut headers)?,
            Some(token) => {
                let value = HeaderValue::try_from(format!("Bearer {token}"));
                let mut value = value.map_err(|_| unsendable("its token"))?;
                value.set_sensitive(true);
                headers.insert(header::AUTHORIZATION, value);
            }
        }
        Ok(headers)
    }

    pub async fn forward(
        &self,
        api: &Backend,
        request: Request<Incoming>,
        identity: &Identity,
        callers_token: Option<&str>,
        address: IpAddr,
    ) -> Result<Forwarded, HttpFailure> {
        let caller = self.headers_for(identity, callers_token)?;
        let (mut head, body) = request.into_parts();
        if head.headers.contains_key(header::UPGRADE) || head.method == Method::CONNECT {
            let message =
                "the gateway does not proxy upgrades, so exec, attach and port-forward do not work through it";
            return Err(HttpFailure::new(StatusCode::BAD_REQUEST, message));
        }
        if let Some(name) = head.headers.keys().find(|name| name.as_str().starts_with("impersonate-")) {
            let message =
                format!("impersonation is not allowed through the gateway, and the request has the header {name}");
            return Err(HttpFailure::new(StatusCode::FORBIDDEN, message));
        }
        remove_hop_by_hop(&mut head.headers);
        remove(&mut head.headers, |name| {
            OURS_TO_SET.contains(&name) || OURS_BY_PREFIX.iter().any(|prefix| name.starts_with(prefix))
        });
        // These come last, so that nothing the caller sent can remove them.
        head.headers.insert("x-forwarded-for", exact(&address.to_string())?);
        head.headers.extend(caller);
        head.uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        head.version = Version::HTTP_11;
        head.extensions.clear();
        if callers_token.is_some() {
            head.extensions.insert(CallersToken);
        }

        let mut forwarded = self.upload.forward(api, head, body).await?;
        match forwarded.response.status() {
            StatusCode::UNAUTHORIZED if callers_token.is_none() => {
                Err(self.upload.unavailable(&anyhow!("it refused the gateway's own credential")))
            }
            StatusCode::SWITCHING_PROTOCOLS => {
                Err(self.upload.unavailable(&anyhow!("it upgraded the connection unasked")))
            }
            _ => {
                remove_hop_by_hop(forwarded.response.headers_mut());
                *forwarded.response.version_mut() = Version::HTTP_11;
                Ok(forwarded)
            }
        }
    }

    fn impersonate(&self, identity: &Identity, headers: &mut HeaderMap) -> Result<(), HttpFailure> {
        headers.insert("impersonate-user", exact(&identity.name)?);
        if !identity.uid.is_empty() {
            headers.insert("impersonate-uid", exact(&identity.uid)?);
        }
        // Leaving out the groups that the API server derives means that the gateway needs no right to any group.
        let implied = identity.implied_groups();
        if identity.groups.len() != implied.len() || identity.groups.iter().any(|group| !implied.contains(group)) {
            for group in &identity.groups {
                headers.append("impersonate-group", exact(group)?);
            }
        }
        for (key, values) in identity.extra.iter().filter(|(key, _)| self.allowed_extras.contains(key)) {
            let name = format!("impersonate-extra-{}", utf8_percent_encode(key, ESCAPED_IN_A_NAME));
            let name = HeaderName::try_from(name).map_err(|_| unsendable(key))?;
            for value in values {
                headers.append(&name, exact(value)?);
            }
        }
        Ok(())
    }
}

/// A value that the API server reads as it is meant. It trims spaces, and takes an empty user for the gateway itself.
fn exact(text: &str) -> Result<HeaderValue, HttpFailure> {
    let value = HeaderValue::from_bytes(text.as_bytes()).ok().filter(|_| !text.is_empty() && text.trim() == text);
    value.ok_or_else(|| unsendable(text))
}

fn unsendable(text: &str) -> HttpFailure {
    HttpFailure::new(
        StatusCode::FORBIDDEN,
        format!("the caller's identity holds {text:?}, which a header cannot carry"),
    )
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<String> =
        named.flat_map(|list| list.split(',')).map(|name| name.trim().to_ascii_lowercase()).collect();
    remove(headers, |name| HOP_BY_HOP.contains(&name) || named.iter().any(|named| named == name));
}

fn remove(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) {
    let names: Vec<HeaderName> = headers.keys().filter(|name| unwanted(name.as_str())).cloned().collect();
    names.iter().for_each(|name| _ = headers.remove(name));
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_identity_that_the_api_server_would_read_as_another_is_refused() {
        let upload = Upload { max_bytes: 0, max_pause: Duration::ZERO, backend: "" };
        let proxy = ApiProxy { upload, allowed_extras: Vec::new() };
        for (name, group) in [("", "a"), (" ", "a"), ("admin ", "a"), ("a\nb", "a"), ("a", " system:masters")] {
            let refusal = proxy.impersonate(&Identity::new(name, "", vec![group.to_owned()]), &mut HeaderMap::new());
            assert_eq!(refusal.unwrap_err().status, StatusCode::FORBIDDEN, "{name:?} in {group:?}");
        }
        let master = Identity::new("admin", "", vec!["system:masters".to_owned()]);
        for token in [None, Some("token")] {
            assert_eq!(proxy.headers_for(&master, token).unwrap_err().status, StatusCode::FORBIDDEN);
        }
    }
}
