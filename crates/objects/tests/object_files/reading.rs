//! The forms in which people keep objects, and the limits on them.

use std::{fs, io, os::unix::fs::symlink, path::Path};

use serde_json::json;
use serval_calico::Direction;
use serval_objects::{FileErrors, ObjectFiles};
use tempfile::TempDir;

use crate::{faults, files, policy, value};

const DB: &str = "\
# The database.
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata:
  name: db
spec:
  selector: role == 'db'
  ingress:
    - &web
      action: Allow
      protocol: TCP
      source: {selector: role == 'web'}
      destination: {ports: [5432, '6000:6010']}
    - <<: *web
      protocol: UDP
";
const DB_KEY: &str = "policy/GlobalNetworkPolicy//db";

fn read(path: &Path) -> Result<ObjectFiles, FileErrors> {
    ObjectFiles::read(&[path.into()], io::empty())
}

fn from_stdin(bytes: impl io::Read) -> Result<ObjectFiles, FileErrors> {
    ObjectFiles::read(&["-".into()], bytes)
}

fn names(files: &ObjectFiles) -> Vec<String> {
    files.alone().unwrap().origins().iter().map(|origin| origin.name.clone()).collect()
}

#[test]
fn a_policy_gets_its_defaults_and_each_rule_its_line() {
    let overlay = files(DB).alone().unwrap();
    let rule = |protocol| {
        let web = "role == 'web'";
        json!({"action": "allow", "protocol": protocol, "src_selector": web, "orig_src_selector": web, "dst_ports": [5432, "6000:6010"]})
    };
    let wanted = json!({"tier": "default", "selector": "role == 'db'", "types": ["ingress"], "inbound_rules": [rule("tcp"), rule("udp")]});
    assert_eq!(value(&overlay, DB_KEY), wanted);
    let origin = overlay.titled("db").unwrap();
    let places = [&origin.place, origin.rule(Direction::Ingress, 1), origin.rule(Direction::Ingress, 2)];
    assert_eq!(places.map(|place| place.line), [2, 10, 14]);
}

#[test]
fn every_encoding_gives_the_same() {
    let utf16 = |order: fn(u16) -> [u8; 2]| Vec::from_iter(format!("\u{feff}{DB}").encode_utf16().flat_map(order));
    let wanted = value(&files(DB).alone().unwrap(), DB_KEY);
    for bytes in
        [format!("\u{feff}{}", DB.replace('\n', "\r\n")).into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    {
        let overlay = from_stdin(&bytes[..]).unwrap().alone().unwrap();
        assert_eq!((value(&overlay, DB_KEY), overlay.origins()[0].place.line), (wanted.clone(), 2));
    }
    let error = from_stdin(&b"a: b\nc: \xe9\n"[..]).unwrap_err().to_string();
    assert!(error.starts_with("standard input:2: this is not text in UTF-8"), "{error}");
}

#[test]
fn lists_arrays_and_json_in_a_row() {
    let bare = |name: &str| json!({"metadata": {"name": name, "uid": "1", "managedFields": [{"fieldsV1": {"f:spec": {}}}]}, "status": {}});
    let whole = |name| {
        let mut object = bare(name);
        object["apiVersion"] = "projectcalico.org/v3".into();
        object["kind"] = "GlobalNetworkSet".into();
        object
    };
    let typed =
        json!({"apiVersion": "projectcalico.org/v3", "kind": "GlobalNetworkSetList", "items": [bare("a"), bare("b")]});
    for text in [
        json!({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": [whole("a"), whole("b")]}).to_string(),
        format!("{typed:#}").replace("  ", "\t"),
        json!([whole("a"), whole("b")]).to_string(),
        format!("{:#}\n{}\n", whole("a"), whole("b")).replace(r#""1""#, r#""\ud83d\ude00\/""#),
        format!("---\n---\n{}\n...\n--- # more\n{}\n---\n", whole("a"), whole("b")),
    ] {
        assert_eq!(names(&files(&text)), ["a", "b"], "{text}");
    }
    assert!(faults(&format!("{}\n\n{}", whole("a"), whole("a"))).starts_with("a.yaml:3: "));
}

fn write_in(dir: &TempDir, path: &str, text: &str) {
    fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
    fs::write(dir.path().join(path), text).unwrap();
}

#[test]
fn a_folder_is_read_in_order_and_each_file_once() {
    let dir = TempDir::new().unwrap();
    let write = |path: &str, text: &str| write_in(&dir, path, text);
    write("README.md", "# {{");
    write("app.yaml", "apiVersion: apps/v1\nkind: Deployment");
    assert!(read(dir.path()).unwrap_err().to_string().ends_with("there is no object here that can be judged"));
    for (path, name) in [("z.yml", "c"), ("b/x.yaml", "b"), ("a.yaml", "a"), (".git/y.yaml", "d"), (".old.yaml", "e")] {
        write(path, &policy(name, ""));
    }
    write(".gitlab-ci.yml", "test: !reference [a]");
    write("db.assert", "kind: PolicyTest\nassertions:\n- from: a\n  to: b");
    symlink("..", dir.path().join("b/loop")).unwrap();
    symlink("../a.yaml", dir.path().join("b/again.yaml")).unwrap();

    let files = read(dir.path()).unwrap();
    assert_eq!(names(&files), ["e", "a", "b", "c"]);
    let noted = files.notes().into_iter().map(|note| note.place.file.rsplit('/').next().unwrap().to_owned());
    assert_eq!(Vec::from_iter(noted), ["app.yaml"]);
    let lines = ["", "/assertions/0/to", "/assertions/0/port"].map(|pointer| files.tests()[0].place_at(pointer).line);
    assert_eq!(lines, [1, 4, 3]);

    write("kustomization.yaml", "resources: [a.yaml]\nnamespace: other");
    symlink("gone", dir.path().join("broken.yaml")).unwrap();
    write(&format!("{}x.yaml", "d/".repeat(33)), "");
    let errors = read(dir.path()).unwrap_err().to_string();
    for part in ["broken.yaml: No such file", "nest more than 32", "kustomization.yaml:2: \"namespace\" may change"] {
        assert!(errors.contains(part), "{errors}");
    }
}

#[test]
fn a_kustomization_must_list_exactly_what_is_read() {
    let dir = TempDir::new().unwrap();
    write_in(&dir, "a.yaml", &policy("a", ""));
    write_in(&dir, "team/b.yaml", &policy("b", ""));
    write_in(&dir, "team/kustomization.yaml", "kind: Kustomization\nresources: [b.yaml]");
    write_in(&dir, "tests.yaml", "kind: PolicyTest");
    let listing = |resources: &str| {
        write_in(&dir, "kustomization.yaml", &format!("resources: [{resources}]"));
        read(dir.path())
    };
    assert_eq!(names(&listing("./a.yaml, team/").unwrap()), ["a", "b"]);
    for (resources, fault) in [
        ("team", "/a.yaml:1: the kustomization above leaves this out"),
        ("a.yaml", "/team/kustomization.yaml:1: the kustomization above leaves this out"),
        ("a.yaml, team, ..", "/kustomization.yaml:1: \"..\" is not among the files"),
        ("a.yaml, team, 'https://example.com/c.yaml'", "c.yaml\" is not among the files"),
    ] {
        let FileErrors(errors) = listing(resources).unwrap_err();
        assert!(errors.len() == 1 && errors[0].to_string().contains(fault), "{errors:?}");
    }
}

#[test]
fn numbers_and_words_mean_what_they_do_to_kubectl() {
    let overlay = files(&policy("db", "order: 010, applyOnForward: yes, selector: !!str has(a)")).alone().unwrap();
    let db = value(&overlay, DB_KEY);
    assert_eq!([&db["order"], &db["apply_on_forward"], &db["selector"]], [&json!(8), &json!(true), &json!("has(a)")]);
}

#[test]
fn what_is_too_large_is_refused() {
    let level = |at: usize| format!("a{at}: &a{at} [{}]\n", vec![format!("*a{}", at - 1); 9].join(","));
    let bomb = format!("a0: &a0 [{}]\n{}", "x".repeat(10_000), String::from_iter((1..30).map(level)));
    let tower = |at: usize| format!("a{at}: &a{at} {}*a{}{}\n", "[".repeat(40), at - 1, "]".repeat(40));
    let many = |item: &str| vec![item; 400].join(",");
    let product = format!(
        "{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: a}}, spec: {{ingress: [{{from: [{}], ports: [{}]}}]}}}}",
        many("{podSelector: {}}"),
        many("{port: 1}")
    );
    for (text, message) in [
        (bomb, "stand for more than 32 MiB"),
        ("a: &a [*a]".into(), "no finished anchor"),
        ("[".repeat(100) + &"]".repeat(100), "nests more than 64"),
        (format!("a0: &a0 x\n{}", String::from_iter((1..9).map(tower))), "a.yaml:3: the document nests more than 64"),
        (
            policy("a", &format!("selector: &s {}, ingress: [{}]", "x".repeat(4_000), many("*s"))),
            "larger than the 1.5 MiB",
        ),
        (product, "100000 pairs"),
    ] {
        assert!(faults(&text).contains(message), "{message}: {}", faults(&text));
    }
    assert_eq!(
        from_stdin(io::repeat(b' ')).unwrap_err().to_string(),
        "standard input: the files have more than 64 MiB"
    );
    assert_eq!(from_stdin(io::empty()).unwrap_err().to_string(), "standard input: it is empty");
}
