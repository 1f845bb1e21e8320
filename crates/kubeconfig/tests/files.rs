//! Kubeconfigs as people save them.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use serval_files::Files;
use serval_kubeconfig::Access;

const SAMPLE: &str = "\
apiVersion: v1
kind: Config
preferences: {}
current-context: b
contexts:
- {name: a, context: {cluster: other, user: other}}
- name: b
  context: {cluster: gateway, user: host, namespace: x}
clusters:
- name: gateway
  cluster:
    server: https://gateway.example.net:8449
    certificate-authority: ca.crt
users:
- name: host
  user:
    token: s3cret
";

fn ca() -> String {
    rcgen::generate_simple_self_signed([]).unwrap().cert.pem()
}

fn load(texts: &[&str]) -> Result<Access, String> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("ca.crt"), ca()).unwrap();
    fs::write(dir.path().join("token"), "\u{feff}s3cret\r\n").unwrap();
    let paths: Vec<_> = (0..texts.len()).map(|number| dir.path().join(format!("config{number}"))).collect();
    paths.iter().zip(texts).for_each(|(path, text)| fs::write(path, text).unwrap());
    Access::from_kubeconfig(&mut Files::default(), &paths).map_err(|error| format!("{error:#}"))
}

#[test]
fn every_spelling_gives_the_same_access() {
    let data = BASE64_STANDARD.encode(ca().replace('\n', "\r\n"));
    let wrapped = format!("certificate-authority-data: |\n      {}\n      {}", &data[..76], &data[76..]);
    let (top, users) = SAMPLE.split_at(SAMPLE.find("users:").unwrap());
    for texts in [
        &[SAMPLE][..],
        &[&format!("\u{feff}# ours\n---\n{SAMPLE}").replace('\n', "\r\n")],
        &[&SAMPLE.replace("certificate-authority: ca.crt", &wrapped)],
        &[&SAMPLE.replace("token: s3cret", "tokenFile: token")],
        &[&SAMPLE.replace("token: s3cret", "token: |\n      s3cret\n    tokenFile: ''\n    as-user-extra: null")],
        &[&SAMPLE.replace("https://", "")],
        &[&SAMPLE.replace("current-context: b", "").replace("- {name: a, context: {cluster: other, user: other}}", "")],
        &[top, users, &SAMPLE.replace("s3cret", "later")],
    ] {
        let access = load(texts).unwrap_or_else(|error| panic!("{error}: {texts:?}"));
        assert_eq!(access.server.to_string(), "https://gateway.example.net:8449/");
        assert_eq!(access.authorization.unwrap(), "Bearer s3cret");
    }
    assert_eq!(load(&[&SAMPLE.replace("s3cret", "0123")]).unwrap().authorization.unwrap(), "Bearer 0123");
    let named = load(&[&SAMPLE.replace("    server:", "    tls-server-name: inner\n    server:")]);
    assert_eq!(named.unwrap().server_name.to_str(), "inner");
}

#[test]
fn an_error_names_the_file_and_the_cause_and_never_the_token() {
    for (from, to, cause) in [
        ("current-context: b", "current-context: c", "no context named \"c\""),
        ("current-context: b", "", "several contexts"),
        ("current-context: b", "current-context: a", "no cluster named \"other\""),
        ("https://", "http://", "not https"),
        (":8449", ":port", "is not"),
        ("ca.crt", "absent.crt", "absent.crt"),
        ("certificate-authority:", "certificate-authority-data:", "not base64"),
        ("ca.crt", "ca.crt\n    insecure-skip-tls-verify: true", "both"),
        ("token: s3cret", "exec: {command: x}", "exec plugin"),
        ("token: s3cret", "tokn: s3cret", "no token"),
        ("token: s3cret", "token: Bearer s3cret", "holds a space"),
        ("token: s3cret", "token: [s3cret", "not a kubeconfig"),
        ("\n    token: s3cret", " s3cret", "not a kubeconfig"),
    ] {
        let error = load(&[&SAMPLE.replace(from, to)]).unwrap_err();
        assert!(error.contains("config0") && error.contains(cause) && !error.contains("s3cret"), "{to}: {error}");
    }
}
