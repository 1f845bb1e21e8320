//! The tunnel through real nginx, and through a CONNECT proxy.

use std::{
    io::{Write, copy},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    thread,
};

use serval_tests::{
    agent::Agent,
    cluster::write_kubeconfig,
    gateway::{Setup, TOKEN},
    host::felix,
    http, nginx,
    process::{PATIENCE, free_port},
};

#[needs::test("nginx")]
fn the_agent_works_through_nginx_terminating_tls_under_a_path() {
    let gateway = Setup::new().start();
    let (link, dir, port) = (gateway.typha().serve(&[("/a", "1")]), gateway.setup.dir.path(), free_port());
    gateway.setup.pki.issue("nginx", &["127.0.0.1"]).unwrap();
    let server = format!(
        "listen 127.0.0.1:{port} ssl; ssl_certificate nginx.crt; ssl_certificate_key nginx.key;
        location /serval/ {{
            proxy_pass {}/; proxy_http_version 1.1;
            proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
        }}",
        gateway.url(),
    );
    let _nginx = nginx::start(dir, &server);

    let kubeconfig = dir.join("kubeconfig");
    write_kubeconfig(&kubeconfig, &format!("https://127.0.0.1:{port}/serval/"), &gateway.setup.pki.ca_path(), TOKEN)
        .unwrap();
    let agent = Agent::start(&mut Agent::command(&kubeconfig, &dir.join("state")), &dir.join("state"));
    let mut host = agent.felix(felix());
    host.converge(&[("/a", "1")]);
    link.send(&[("/a", "2")]);
    host.converge(&[("/a", "2")]);
}

#[test]
fn the_agent_honours_https_proxy_with_credentials_and_no_proxy() {
    let gateway = Setup::new().start();
    let (_link, dir, target) = (gateway.typha().serve(&[("/a", "1")]), gateway.setup.dir.path(), gateway.https);
    let (proxy, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let url = format!("http://user:p%40ss@{}", proxy.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in proxy.incoming().flatten() {
            sender.send(http::read_head(&mut client).unwrap()).unwrap();
            client.write_all(b"HTTP/1.0 200 Connection established\r\n\r\n").unwrap();
            let server = TcpStream::connect(target).unwrap();
            for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                thread::spawn(move || copy(&mut from, &mut to));
            }
        }
    });
    let sync_with = |no_proxy: &str| {
        let state = dir.join("state");
        let mut command = Agent::command(&gateway.kubeconfig("host", TOKEN), &state);
        let agent = Agent::start(command.env("HTTPS_PROXY", &url).env("NO_PROXY", no_proxy), &state);
        agent.felix(felix()).converge(&[("/a", "1")]);
    };

    sync_with("example.net");
    let request = requests.recv_timeout(PATIENCE).unwrap();
    assert!(request.starts_with(&format!("CONNECT {target} ")), "{request}");
    assert_eq!(http::header(&request, "proxy-authorization"), Some("Basic dXNlcjpwQHNz"));
    sync_with("example.net, 127.0.0.0/8");
    assert!(requests.try_recv().is_err());
}
