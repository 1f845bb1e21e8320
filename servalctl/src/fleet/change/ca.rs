//! `servalctl ca`. Each command moves the record by one stage, and can be run again if it was cut short.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::json;
use serval_cli::printable;
use serval_enrollment::{JoinString, Trust};
use serval_k8s::{
    api::{Api, Verb},
    kinds::{self, ObjectKey},
    object::{config_text, secret_text},
};
use serval_plan::{
    address::Address,
    mode::GatewayFeature,
    names,
    pki::{self, Certificates, Keypair},
    resource::{NonClusterHostStatus, OWN_SECRETS, ValidSpec},
    rotation::{CONDITION, REMEDY, Rotation, RotationStage},
    site,
};
use time::OffsetDateTime;

use super::readiness::{NotReady, ReadinessGate, Requirement};
use crate::{
    cluster::{self, Location},
    output::OutputFormat,
};

#[derive(Debug, clap::Subcommand)]
pub enum CaCommand {
    /// Start the change: hosts learn to trust a new CA beside the old one.
    Rotate {
        /// Move to this TLS Secret in Typha's namespace, and not to a new CA of Serval's own.
        #[arg(long, env = "SERVAL_TO_SECRET", value_name = "NAME", value_parser = site::name)]
        to_secret: Option<String>,

        /// That Secret has no ca.crt: hosts end up checking the gateway against their own public CAs.
        #[arg(long, env = "SERVAL_PUBLIC_CA", requires = "to_secret")]
        public_ca: bool,

        #[command(flatten)]
        common: CaFlags,
    },

    /// Go to the next stage once every host is ready: first serve with the new CA, and then drop the old one.
    Advance {
        #[command(flatten)]
        gate: ReadinessGate,

        #[command(flatten)]
        common: CaFlags,
    },

    /// Go back one stage: serve with the old CA again, and then drop the new one.
    Undo {
        #[command(flatten)]
        gate: ReadinessGate,

        #[command(flatten)]
        common: CaFlags,
    },
}

#[derive(Debug, clap::Args)]
pub struct CaFlags {
    #[command(flatten)]
    format: OutputFormat,

    #[command(flatten)]
    location: Location,
}

struct CaChange<'a> {
    api: &'a Api,
    namespace: String,
    rotation: Rotation,
    /// As it was read. A write fails if somebody else has changed it since.
    record: Secret,
    left_behind: NotReady,
}

impl CaCommand {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let (Self::Rotate { common, .. } | Self::Advance { common, .. } | Self::Undo { common, .. }) = self;
        let namespace = common.location.namespace(api).await?;
        let record = api.get::<Secret>(&Rotation::key()).await?;
        let rotation = record.as_ref().map(Rotation::of).transpose();
        let rotation = rotation.with_context(|| format!("cannot use {}", Rotation::key()))?.unwrap_or_default();
        let before = rotation.stage;
        let mut change =
            CaChange { api, namespace, rotation, record: record.unwrap_or_default(), left_behind: NotReady::new() };
        let outcome = match self {
            Self::Rotate { to_secret, public_ca, .. } => change.start(to_secret.as_deref(), *public_ca).await,
            Self::Advance { gate, .. } => change.advance(gate).await,
            Self::Undo { gate, .. } => change.undo(gate).await,
        };
        let stage = if outcome.is_ok() { change.rotation.stage } else { before };
        let outcome = outcome.and_then(|message| common.format.say(&message));
        common.format.conclude(json!({"stage": stage, "leftBehind": change.left_behind}), outcome)
    }
}

impl CaChange<'_> {
    async fn start(&mut self, to_secret: Option<&str>, is_public: bool) -> Result<String> {
        let stage = self.rotation.stage;
        ensure!(stage == RotationStage::Done, "a change is under way ({}): advance it, or undo it", stage.meaning());
        let (resource, _) = self.resource().await?;
        resource.mode.require(GatewayFeature::CaChange)?;
        let (directions, _) =
            cluster::directions(self.api).await?.context("see `servalctl status`: no gateway is rendered")?;
        let (now, serving) = (OffsetDateTime::now_utc(), resource.spec.serving_secret_name.as_deref());

        let own = self.api.get::<Secret>(&serval_plan::ca_key()).await?.filter(|_| serving.is_none());
        let own = own.and_then(|secret| Keypair::from_secret(&secret, now).ok());
        let (old, old_is_public) = match (serving, &own) {
            (Some(name), _) => {
                let (pair, pins, has_no_ca) = self.supplied(name).await?;
                (pins, has_no_ca && !pair.chain.ends_in_a_root())
            }
            (None, Some(own)) => (own.chain.as_trust(), false),
            (None, None) => (self.published_ca().await?, false),
        };
        let (mut next, mut bridge) = (None, None);
        let new = match to_secret {
            Some(name) => {
                ensure!(serving != Some(name) && !OWN_SECRETS.contains(&name), "{name} is in use: name another Secret");
                let (pair, pins, has_no_ca) = self.supplied(name).await?;
                ensure!(
                    is_public || !has_no_ca,
                    "{name} has no ca.crt for its certificate: add one, or give --public-ca"
                );
                ensure!(has_no_ca || !is_public, "{name} has a ca.crt, which hosts will pin: leave out --public-ca");
                let former = directions.former.iter().filter_map(|url| Some(Address::of_endpoint(url)?.host));
                let mut hosts = resource.additional_hosts().chain(former).chain([resource.endpoint.host.clone()]);
                if let Some(host) = hosts.find(|host| !pair.chain.identity().covers(host)) {
                    bail!("the certificate in {name} does not name {host}, which hosts use");
                }
                pins
            }
            None => {
                let ca = next.insert(Keypair::new_ca(now)?);
                bridge = own.map(|own| own.vouch_for_successor(ca, now)).transpose()?;
                ca.chain.as_trust()
            }
        };
        let most = JoinString::MAX_AUTHORITIES;
        ensure!(old.and(&new).0.len() <= most, "the old and the new CAs are more than the {most} that a host pins");
        self.rotation = Rotation {
            stage: RotationStage::TrustBoth,
            secret_name: to_secret.map(str::to_owned),
            old,
            new,
            old_is_public,
            new_is_public: is_public,
            bridge,
            retired: std::mem::take(&mut self.rotation.retired),
        };
        self.save(next.as_ref()).await?;
        Ok("Hosts now learn the new CA. `servalctl status` shows those that have not. Next: servalctl ca advance"
            .into())
    }

    /// A Secret of the user's own: its pair, what hosts pin for it, and whether that is for want of a `ca.crt`.
    async fn supplied(&self, name: &str) -> Result<(Keypair, Trust, bool)> {
        let key = kinds::SECRET.within(&self.namespace, name);
        let secret: Secret = self.api.get(&key).await?.with_context(|| format!("{key} does not exist"))?;
        let pair =
            Keypair::from_secret(&secret, OffsetDateTime::now_utc()).with_context(|| format!("cannot use {key}"))?;
        let (pins, top) = (pki::pins_of(&secret, &pair), Trust(Vec::from_iter(pair.chain.as_trust().0.pop())));
        Ok((pair, pins.clone().unwrap_or(top), pins.is_none()))
    }

    /// This copy outlasts a CA that has vanished.
    async fn published_ca(&self) -> Result<Trust> {
        let key = kinds::CONFIG_MAP.within(&self.namespace, names::CA_BUNDLE);
        let bundle: ConfigMap = self.api.get(&key).await?.with_context(|| format!("{key} does not exist"))?;
        let bundle = Certificates::parse(config_text(&bundle, names::CA_KEY).unwrap_or_default());
        Ok(bundle.with_context(|| format!("cannot use {key}"))?.as_trust())
    }

    async fn advance(&mut self, gate: &ReadinessGate) -> Result<String> {
        ensure!(self.rotation.stage != RotationStage::Done, "no change is under way: `servalctl ca rotate` starts one");
        self.await_rollout(gate).await?;
        let (directions, _) = cluster::directions(self.api).await?.unwrap_or_default();
        let need = Requirement { left: Vec::new(), ..Requirement::of(&directions) };
        self.left_behind = gate.await_hosts(self.api, &self.namespace, &need).await?;
        if self.rotation.stage == RotationStage::TrustBoth {
            self.rotation.stage = RotationStage::ServeNew;
            self.save(None).await?;
            return Ok("The gateway now moves to the new CA. Next, and for good: servalctl ca advance".into());
        }

        let secret_name = self.rotation.secret_name.clone();
        if secret_name.is_none() {
            let (key, new) = (serval_plan::ca_key(), Keypair::from_secret(&self.record, OffsetDateTime::now_utc())?);
            let stored = self.api.get::<Secret>(&key).await?.unwrap_or_else(|| new.to_secret());
            store(self.api, &key, &Secret { data: new.to_secret().data, ..stored }).await?;
        }
        let mut message = "Hosts now drop the old CA. The change is done.".to_owned();
        if self.resource().await?.0.spec.serving_secret_name != secret_name {
            let key = kinds::NON_CLUSTER_HOST.named(names::RESOURCE);
            self.api.merge(&key, &json!({"spec": {"servingSecretName": secret_name}})).await?;
            let value = secret_name.as_deref().unwrap_or("unset");
            message += &format!(" spec.servingSecretName is now {value}: make it so in your own manifests too.");
        }
        if self.rotation.new_is_public {
            message += " Print each group's string again, with --public-ca: a pin lasts only until a renewal.";
        }
        self.rotation.finish();
        self.save(None).await.map(|()| message)
    }

    async fn undo(&mut self, gate: &ReadinessGate) -> Result<String> {
        let message = match self.rotation.stage {
            RotationStage::Done => {
                bail!("no change is under way, and one that is done cannot be undone: start another")
            }
            RotationStage::ServeNew => {
                let supplied = self.resource().await?.0.spec.serving_secret_name;
                let own = self.api.get::<Secret>(&serval_plan::ca_key()).await?;
                let is_new = |own: &Secret| secret_text(own, "tls.crt") == secret_text(&self.record, "tls.crt");
                let is_in_place = match &self.rotation.secret_name {
                    Some(_) => supplied == self.rotation.secret_name,
                    None => supplied.is_none() && own.as_ref().is_some_and(is_new),
                };
                ensure!(!is_in_place, "the last stage has begun, and has replaced the old CA: advance the change");
                ensure!(
                    supplied.is_some() || own.is_some() || self.rotation.secret_name.is_some(),
                    "the old CA has vanished, so nothing can be served with it again: advance the change"
                );
                self.rotation.stage = RotationStage::TrustBoth;
                "The gateway now goes back to the old CA. To drop the new one too: servalctl ca undo"
            }
            RotationStage::TrustBoth => {
                self.await_rollout(gate).await?;
                self.rotation.cancel();
                "Hosts now drop the new CA. The change is undone."
            }
        };
        self.save(None).await.map(|()| message.to_owned())
    }

    /// Until every replica serves as the stage says. While the controller has a problem, it may have rendered nothing.
    async fn await_rollout(&self, gate: &ReadinessGate) -> Result<()> {
        let obstacle = async || {
            let (_, status) = self.resource().await?;
            let find = |kind: &str| status.conditions.iter().find(|condition| condition.r#type == kind);
            let is_rendered = find(CONDITION).is_some_and(|found| found.reason == self.rotation.stage.name());
            let is_done = is_rendered && find("Progressing").is_some_and(|found| found.status == "False");
            let mut problems =
                find("Degraded").filter(|it| it.status == "True").into_iter().flat_map(|it| it.message.lines());
            let problem = problems.find(|line| !line.ends_with(REMEDY)).map(printable);
            let has_no_controller = status.conditions.is_empty() && gate.force;
            let is_late = !is_done && !has_no_controller;
            Ok(problem.or(is_late.then(|| "the gateway has not rolled out yet; see `servalctl status`".into())))
        };
        let passed = gate.pass(obstacle).await;
        if let Some(error) = passed.as_ref().err().filter(|_| gate.force) {
            eprintln!("Warning: going on all the same: {}.", error.root_cause());
            return Ok(());
        }
        passed
    }

    async fn resource(&self) -> Result<(ValidSpec, NonClusterHostStatus)> {
        let stored = cluster::resource(self.api).await?.context("there is no NonClusterHost")?;
        Ok((cluster::valid(&stored)?, NonClusterHostStatus::of(&stored)))
    }

    async fn save(&mut self, new_ca: Option<&Keypair>) -> Result<()> {
        self.rotation.write_to(&mut self.record, new_ca);
        store(self.api, &Rotation::key(), &self.record).await
    }
}

async fn store(api: &Api, key: &ObjectKey, secret: &Secret) -> Result<()> {
    let verb = if secret.metadata.resource_version.is_some() { Verb::Replace } else { Verb::Create };
    api.write(verb, key, &key.object(secret)).await.map(drop).with_context(|| format!("cannot write {key}"))
}
