//! The choice of a proxy against Go's own, and the agent through real ones.

use std::{fs, net::SocketAddr, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use fastrand::Rng;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use serval_net::Proxy;
use serval_tests::{
    agent::Agent,
    cluster::write_kubeconfig,
    gateway::{Setup, TOKEN},
    host::felix,
    installed::world::text,
    network::{self, GATEWAY},
    process::{Process, eventually, run},
    proxies::{PASSWORD, Squid, USERINFO},
    tools,
};

const SECRET: &str = "5ecret";
const PROXIES: [&str; 4] = ["proxy.example", "PROXY_1", "198.51.100.1", "[2001:db8::80]"];

/// One of the alternatives, which `|` parts.
fn pick<'a>(random: &mut Rng, alternatives: &'a str) -> &'a str {
    random.choice(Vec::from_iter(alternatives.split('|'))).unwrap()
}

fn setting(random: &mut Rng) -> Value {
    let scheme = pick(random, "||http://|http://|HTTP://|https://|socks5://|socks5h://");
    let odd = pick(random, "|||%40|%2f|%ff|@|:|!$&'()*+,;=|~_.-|#|/|?|%|%zz| |é|[|^");
    let userinfo = [String::new(), "user@".into(), format!("user:{SECRET}{odd}x@"), format!("a%5Cb:{odd}{SECRET}@")];
    let (userinfo, proxy) = (random.choice(userinfo).unwrap(), random.choice(PROXIES).unwrap());
    let (port, path) = (pick(random, "|:3128|:3128|:80|:|:0080|:x"), pick(random, "|||/|/path|?a|#b"));
    let mut entry = || {
        let names = "example.com|.example.com|*.example.com|hosts.example.com|HOSTS.Example.com|ample.com|com|*|.|*.|\
            hosts.example.com.|*example.com|192.0.2.1|192.0.2.0/24|192.0.2.77/24|192.0.3.0/24|0.0.0.0/0|2.1|.0.2.1|\
            2001:db8::1|[2001:db8::1]|[2001:DB8:0::1]|2001:db8::/32|::/0|::ffff:192.0.2.1|192.0.2.*|https://example.com|";
        [" ||", names, "||||:443|:8443|:|:0443|:x", " ||"].map(|alternatives| pick(random, alternatives)).concat()
    };
    let exemptions = [entry(), entry(), entry()][..random.usize(..4)].join(",");
    let hosts = "hosts.example.com|Hosts.Example.COM|example.com|a.b.example.com|notexample.com|hosts.example.com.|\
        localhost|a.localhost|127.0.0.9|192.0.2.1|192.0.2.1|[2001:db8::1]|[::1]|[::ffff:192.0.2.1]";
    let server = format!("https://{}{}", pick(random, hosts), pick(random, "|:443|:8443"));
    json!({"Proxy": format!("{scheme}{userinfo}{proxy}{port}{path}"), "NoProxy": exemptions, "Server": server})
}

/// In the shape of Go's answer.
fn described(proxy: &Proxy) -> Value {
    let Some(((host, port), url)) = proxy.address().zip(proxy.secret_url()) else { return Value::Null };
    let (scheme, rest) = url.split_once("://").unwrap();
    let decode = |part| BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(part)));
    let credentials = rest.split_once('@').map(|(userinfo, _)| Vec::from_iter(userinfo.split(':').map(decode)));
    json!([scheme, host, port, credentials])
}

#[needs::test("go")]
fn the_proxy_and_its_credentials_are_those_that_go_takes() {
    let (dir, mut random) = (tempfile::tempdir().unwrap(), Rng::with_seed(1));
    let settings = Vec::from_iter((0..20_000).map(|_| setting(&mut random)));
    let file = dir.path().join("settings.json");
    fs::write(&file, json!(settings).to_string()).unwrap();
    let printed = run(Command::new(tools::gobpeer(dir.path())).arg("proxies").arg(file).arg("-")).unwrap();
    let mut outcomes = [0; 3];
    for (setting, go) in settings.iter().zip(serde_json::from_str::<Vec<Value>>(&printed).unwrap()) {
        let value_of = |name: &str| match name {
            "https_proxy" => Some(text(&setting["Proxy"]).to_owned()),
            "NO_PROXY" => Some(text(&setting["NoProxy"]).to_owned()),
            _ => Some(String::new()),
        };
        let ours = Proxy::from_variables(value_of, &text(&setting["Server"]).parse().unwrap());
        assert!(!format!("{ours:?}").contains(SECRET), "{ours:?}");
        let scheme = text(&go["Scheme"]).trim_end_matches('h');
        let usual_port = [("http", 80), ("https", 443), ("socks5", 1080)].into_iter().find(|(it, _)| *it == scheme);
        let port = text(&go["Port"]).parse().ok().or(usual_port.map(|(_, port)| port));
        let theirs = if scheme.is_empty() { Value::Null } else { json!([scheme, go["Host"], port, go["Credentials"]]) };
        match ours {
            Ok(ours) => {
                assert_eq!(described(&ours), theirs, "{setting}");
                outcomes[usize::from(theirs.is_null())] += 1;
            }
            // Go then dials a host that nobody meant, or ignores the setting without a word.
            Err(error) => {
                let is_meant = PROXIES.iter().any(|proxy| proxy.trim_matches(['[', ']']) == go["Host"]);
                assert!(!is_meant, "{setting}: Go takes {theirs}, and not {error:#}");
                outcomes[2] += 1;
            }
        }
    }
    assert!(outcomes.iter().all(|count| *count > 2000), "{outcomes:?}");
}

#[needs::test(root, "squid", "openssl", "microsocks")]
fn the_agent_goes_through_each_kind_of_proxy_and_tells_no_password() {
    network::become_cluster();
    let (squid, setup) = (Squid::start(), Setup::new().set("HOST", GATEWAY.to_string()).set("PORT", "443"));
    let mut socks = Command::new(tools::program("microsocks"));
    let socks = Process::spawn("microsocks", socks.args(["-u", "user", "-P", PASSWORD])).unwrap();
    setup.pki.issue("gateway", &[&GATEWAY.to_string()]).unwrap();
    let gateway = setup.start();
    let (_link, dir) = (gateway.typha().serve(&[("/a", "1")]), gateway.setup.dir.path());
    let (kubeconfig, state, server) = (dir.join("kubeconfig"), dir.join("state"), SocketAddr::from((GATEWAY, 443)));
    write_kubeconfig(&kubeconfig, &format!("https://{GATEWAY}"), &gateway.setup.pki.ca_path(), TOKEN).unwrap();
    let start = |variables: &[(&str, &str)]| {
        let _ = fs::remove_file(state.join("policy"));
        let mut command = Agent::command(&kubeconfig, &state);
        Agent::start(command.env("SSL_CERT_FILE", squid.ca()).envs(variables.iter().copied()), &state)
    };
    let sync = |variables: &[(&str, &str)]| start(variables).felix(felix()).converge(&[("/a", "1")]);

    let dead = format!("http://{GATEWAY}:1");
    sync(&[("HTTPS_PROXY", &dead), ("NO_PROXY", "example.com, 192.0.2.1:443")]);
    sync(&[("ALL_PROXY", &dead), ("HTTP_PROXY", &dead)]);
    for (number, scheme) in [(1, "http"), (2, "https")] {
        sync(&[("HTTPS_PROXY", &Squid::url(scheme)), ("NO_PROXY", "192.0.2.1:80")]);
        eventually("Squid has carried the tunnel", || squid.carried(server) == number);
    }
    sync(&[("https_proxy", &format!("socks5://{USERINFO}@{GATEWAY}"))]);
    socks.wait_for_output(&format!("connected to {server}")).unwrap();

    let wrong = Squid::url("http").replace("p%40ss", SECRET);
    let refused = start(&[("HTTPS_PROXY", &wrong), ("SERVAL_LOG_LEVEL", "debug")]);
    refused.process.wait_for_output("407 Proxy Authentication Required").unwrap();
    assert!(!refused.process.log().contains(SECRET));
    drop(refused);
    let untrusted = start(&[("HTTPS_PROXY", &Squid::url("https")), ("SSL_CERT_FILE", "/dev/null")]);
    untrusted.process.wait_for_output("whose CA must be among the system's or the kubeconfig's").unwrap();
    drop(untrusted);

    // A Felix that reads the API itself gets the agent's proxy.
    fs::write(dir.join("felix.override.env"), format!("KUBECONFIG={}", kubeconfig.display())).unwrap();
    let variables = start(&[("HTTPS_PROXY", &Squid::url("http")), ("no_proxy", "a, b")]).felix_env;
    assert_eq!([&variables["HTTPS_PROXY"], &variables["no_proxy"]], [&Squid::url("http"), "a, b"]);
    assert!(!start(&[]).felix_env.contains_key("HTTPS_PROXY"));
}
