//! A kubeconfig's structure, and the choice of its current context.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, bail};
use serde::{Deserialize, de::IgnoredAny};
use serval_files::Files;

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Document {
    current_context: Option<String>,
    contexts: Option<Vec<Named<Context>>>,
    clusters: Option<Vec<Named<Cluster>>>,
    users: Option<Vec<Named<User>>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: String,
    #[serde(alias = "context", alias = "cluster", alias = "user")]
    item: Option<T>,
}

#[derive(Default, Deserialize)]
struct Context {
    cluster: Option<String>,
    user: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Cluster {
    pub(crate) server: Option<String>,
    pub(crate) tls_server_name: Option<String>,
    pub(crate) certificate_authority: Option<PathBuf>,
    pub(crate) certificate_authority_data: Option<String>,
    pub(crate) insecure_skip_tls_verify: Option<bool>,
    pub(crate) proxy_url: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct User {
    pub(crate) token: Option<String>,
    #[serde(rename = "tokenFile")]
    pub(crate) token_file: Option<PathBuf>,
    pub(crate) client_certificate: Option<PathBuf>,
    pub(crate) client_certificate_data: Option<String>,
    pub(crate) client_key: Option<PathBuf>,
    pub(crate) client_key_data: Option<String>,
    pub(crate) exec: Option<IgnoredAny>,
}

pub(crate) fn names(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(":")
}

pub(crate) fn select(files: &mut Files, paths: &[PathBuf]) -> Result<(Cluster, User)> {
    let mut merged = Document::default();
    for path in paths {
        let mut document = files.parse(path, parse)?;
        document.anchor(path.parent().unwrap_or(Path::new("")));
        merged.current_context = merged.current_context.or(document.current_context.filter(|name| !name.is_empty()));
        merged.contexts.get_or_insert_default().extend(document.contexts.into_iter().flatten());
        merged.clusters.get_or_insert_default().extend(document.clusters.into_iter().flatten());
        merged.users.get_or_insert_default().extend(document.users.into_iter().flatten());
    }
    merged.select().with_context(|| names(paths))
}

fn parse(text: &str) -> Result<Document> {
    // An error must not quote the file, which holds the token.
    let options = serde_saphyr::options! { with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| anyhow!("not a kubeconfig: {error}"))
}

impl Document {
    /// Paths are relative to the file that names them.
    fn anchor(&mut self, dir: &Path) {
        let clusters = self.clusters.iter_mut().flatten().filter_map(|named| named.item.as_mut());
        let users = self.users.iter_mut().flatten().filter_map(|named| named.item.as_mut());
        let users = users.flat_map(|user| [&mut user.token_file, &mut user.client_certificate, &mut user.client_key]);
        for path in clusters.map(|cluster| &mut cluster.certificate_authority).chain(users) {
            *path = path.take().filter(|path| !path.as_os_str().is_empty()).map(|path| dir.join(path));
        }
    }

    fn select(self) -> Result<(Cluster, User)> {
        let name = match (self.current_context, self.contexts.as_deref()) {
            (Some(name), _) => name,
            (None, Some([only])) => only.name.clone(),
            (None, None | Some([])) => bail!("there is no context"),
            (None, _) => bail!("there are several contexts and no current-context"),
        };
        let context = find(self.contexts, "context", Some(name))?;
        Ok((find(self.clusters, "cluster", context.cluster)?, find(self.users, "user", context.user)?))
    }
}

fn find<T: Default>(list: Option<Vec<Named<T>>>, kind: &str, name: Option<String>) -> Result<T> {
    let name = name.with_context(|| format!("the context names no {kind}"))?;
    let named = list.into_iter().flatten().find(|named| named.name == name);
    Ok(named.with_context(|| format!("there is no {kind} named {name:?}"))?.item.unwrap_or_default())
}
