//! Certificates in the shapes that Calico's installers make, from the real `openssl`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{process::run, tools};

/// Each file is `<name>.crt` or `<name>.key` in its folder.
pub struct OpenSsl {
    program: PathBuf,
    dir: PathBuf,
}

impl OpenSsl {
    pub fn new(dir: &Path) -> Self {
        Self { program: tools::program("openssl"), dir: dir.to_owned() }
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(&self.dir).args(arguments.split_whitespace());
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        run(&mut self.command(arguments)).unwrap()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.join(file)
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    /// An RSA-2048 key in PKCS#1.
    fn key(&self, name: &str) {
        self.run(&format!("genrsa -traditional -out {name}.key 2048"));
    }

    pub fn ca(&self, name: &str, common_name: &str) {
        self.key(name);
        self.run(&format!("req -x509 -key {name}.key -subj /CN={common_name} -days 30 -out {name}.crt"));
    }

    /// With no `extensions` the certificate is X.509 v1. A key that is there already is kept.
    pub fn leaf(&self, name: &str, common_name: &str, ca: &str, extensions: &[&str]) {
        if !self.path(&format!("{name}.key")).exists() {
            self.key(name);
        }
        fs::write(self.path("extensions"), extensions.join("\n")).unwrap();
        let request = format!("req -new -key {name}.key -subj /CN={common_name}");
        let sign = format!("-CA {ca}.crt -CAkey {ca}.key -days 30 -out {name}.crt");
        // From OpenSSL 3.2, only this flag makes v1. Before, there is no such flag.
        if !extensions.is_empty()
            || run(&mut self.command(&format!("{request} -x509v1 -config /dev/null {sign}"))).is_err()
        {
            self.run(&format!("{request} -out request"));
            self.run(&format!(
                "x509 -req -in request {sign} {}",
                extensions.first().map_or("", |_| "-extfile extensions")
            ));
        }
        let version = if extensions.is_empty() { "Version: 1" } else { "Version: 3" };
        assert!(self.run(&format!("x509 -noout -text -in {name}.crt")).contains(version));
    }
}
