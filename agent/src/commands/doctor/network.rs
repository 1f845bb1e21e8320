//! The checks up to a verified TLS connection. None of them sends the token.

use serval_kubeconfig::Access;
use serval_net::dial;
use serval_tls::Verifier;

use super::check::{CheckResult, OrRemedy, fault};
use crate::{cluster::ApiClient, machine::clock};

/// Beyond this, new certificates and tokens start to look invalid.
const MAX_SKEW_SECONDS: i64 = 300;

pub async fn name(api: &ApiClient) -> CheckResult {
    let hop = api.first_hop();
    let remedy = format!("Give {} an address in DNS or /etc/hosts, and check /etc/resolv.conf.", hop.host);
    let addresses: Vec<_> = hop.resolve().await.or_remedy(remedy)?.iter().map(|found| found.ip().to_string()).collect();
    Ok(format!("{} is {}", hop.host, addresses.join(", ")))
}

pub async fn route(api: &ApiClient) -> CheckResult {
    let hop = api.first_hop();
    let remedy = match api.proxy.address() {
        Some(_) => "Check that the proxy runs, and the proxy-url in the kubeconfig or HTTPS_PROXY.",
        None => {
            "Check with `servalctl status` that the gateway is up, then its load balancer and the firewalls between. If this \
                 host's own policy is in the way, see troubleshooting.md on lock-outs."
        }
    };
    dial::tcp(&hop.host, hop.port).await.or_remedy(remedy)?;
    Ok(format!("port {} of {} accepts connections", hop.port, hop.host))
}

pub async fn proxy(api: &ApiClient) -> CheckResult {
    let Some((host, _)) = api.proxy.address() else { return Ok("none".into()) };
    let remedy =
        "Have the proxy allow CONNECT to the gateway. A 407 means that its URL needs the right user and password.";
    api.proxy.open(&api.access.server, &api.access.tls).await.or_remedy(remedy)?;
    Ok(format!("{host} passes connections on"))
}

/// Asks without checking the certificate and so without the token: even a refusal carries the date.
pub async fn clock(api: &ApiClient) -> CheckResult {
    let tls = serval_tls::client_config(Verifier::insecure(), None);
    let stranger =
        ApiClient { access: Access { tls, authorization: None, ..api.access.clone() }, proxy: api.proxy.clone() };
    let Some(date) = stranger.get("/version").await.ok().and_then(|answer| answer.date) else {
        return Ok("not compared, since the server gave no date".into());
    };
    let skew = clock::now() - date;
    if skew.abs() <= MAX_SKEW_SECONDS {
        return Ok(format!("within {} s of the server's", skew.abs() + 1));
    }
    let way = if skew > 0 { "ahead of" } else { "behind" };
    fault(format!("this host's clock is {} s {way} the server's", skew.abs()), "Set it: `timedatectl set-ntp true`.")
}

pub async fn certificate(api: &ApiClient) -> CheckResult {
    let Err(error) = api.connect().await else { return Ok("the kubeconfig's CA vouches for the server".into()) };
    let remedy = match format!("{error:#}") {
        cause if cause.contains("names someone else") => {
            "Use the name in the NonClusterHost's spec.endpoint, or add this one to spec.additionalNames."
        }
        cause if cause.contains("no CA in the bundle") => {
            "Something on the way ends TLS, or Serval's CA was replaced. Enroll the host again, with --ca-file in the \
             first case."
        }
        cause if cause.contains("certificate is refused") => "Renew the server's certificate: see `servalctl status`.",
        _ => "Check that this port leads to the gateway, with TLS passed through.",
    };
    Err(error).or_remedy(remedy)
}
