//! The certificate that the gateway serves with, and the CAs that hosts need for it, through a change of the CA.

use k8s_openapi::api::core::v1::Secret;
use serval_enrollment::{Directions, Trust};
use serval_k8s::kinds;

use super::{
    inputs::ClusterView,
    keys,
    outcome::{Obstacle, Plan, ProblemReason},
};
use crate::{
    names::{self, GATEWAY, SERVING_SECRET},
    pki::{self, Certificates, Keypair},
    resource::{StatusCondition, ValidSpec},
    rotation::{self, Rotation, RotationStage},
};

pub struct ServingCas {
    /// `None` if it cannot be used, which the plan then says.
    own: Option<Keypair>,
    rotation: Rotation,
    /// The CA that is to replace it.
    next: Option<Keypair>,
}

pub struct ServingCertificate {
    pub secret: String,
    pub pair: Keypair,
    /// The part of the directions that is about CAs.
    pub trust: Directions,
}

impl ServingCertificate {
    /// The pair, if Serval's CA issued it.
    pub fn issued(&self) -> Option<&Keypair> {
        (self.secret == SERVING_SECRET).then_some(&self.pair)
    }
}

impl ServingCas {
    pub fn find(cluster: &ClusterView, plan: &mut Plan) -> Result<Self, Obstacle> {
        let own = keys::own_ca(cluster, plan);
        let own = plan.attempt(own);
        let Some(secret) = cluster.find::<Secret>(&Rotation::key())? else {
            return Ok(Self { own, rotation: Rotation::default(), next: None });
        };
        let unusable = |error| {
            ProblemReason::CertificateError.obstacle(format!("cannot use {}: {error:#}; restore it", Rotation::key()))
        };
        let rotation = Rotation::of(&secret).map_err(unusable)?;
        let has_next = rotation.stage != RotationStage::Done && rotation.secret_name.is_none();
        let next = has_next.then(|| Keypair::from_secret(&secret, cluster.now)).transpose().map_err(unusable)?;
        Ok(Self { own, rotation, next })
    }

    /// Serval's CA, and the one that is to replace it.
    pub fn own_pem(&self) -> Option<String> {
        let own = &self.own.as_ref()?.chain_pem;
        Some(
            own.clone()
                + self.next.as_ref().map(|next| next.chain_pem.as_str()).filter(|next| next != own).unwrap_or(""),
        )
    }

    pub fn condition(&self) -> Option<StatusCondition> {
        let stage = self.rotation.stage;
        (stage != RotationStage::Done)
            .then(|| StatusCondition::new(rotation::CONDITION, Some(true), &stage.name(), stage.meaning()))
    }

    /// `None` while there is no CA to issue with. `hosts` are the names to serve, the current one first.
    pub fn serve(
        &self,
        cluster: &ClusterView,
        resource: &ValidSpec,
        hosts: &[String],
        plan: &mut Plan,
    ) -> Result<Option<ServingCertificate>, Obstacle> {
        let Rotation { stage, secret_name, old, new, retired, .. } = &self.rotation;
        let (supplied, ca) = match stage {
            RotationStage::ServeNew => (secret_name, &self.next),
            _ => (&resource.spec.serving_secret_name, &self.own),
        };
        let (pair, pins) = match (supplied, ca) {
            (Some(name), _) => self.supplied(cluster, name, hosts, plan)?,
            (None, Some(ca)) => (self.issued(cluster, ca, hosts, plan)?, ca.chain.as_trust()),
            // The certificate of a CA that is lost lasts long enough to tell the hosts of the next.
            (None, None) if *stage == RotationStage::TrustBoth => {
                (keys::supplied(cluster, SERVING_SECRET, "the change of the CA")?, Trust::default())
            }
            (None, None) => return Ok(None),
        };
        let is_changing = *stage != RotationStage::Done;
        let authorities = if is_changing { old.and(new) } else { pins };
        let trust = Directions {
            authorities,
            retired: retired.clone(),
            is_changing,
            leaves_public: self.rotation.old_is_public,
            goes_public: self.rotation.new_is_public,
            serves_new: *stage == RotationStage::ServeNew,
            ..Directions::default()
        };
        Ok(Some(ServingCertificate { secret: supplied.as_deref().unwrap_or(SERVING_SECRET).to_owned(), pair, trust }))
    }

    fn issued(
        &self,
        cluster: &ClusterView,
        ca: &Keypair,
        hosts: &[String],
        plan: &mut Plan,
    ) -> Result<Keypair, Obstacle> {
        let bridge = self.rotation.bridge.as_deref().filter(|_| self.rotation.stage != RotationStage::TrustBoth);
        let damaged =
            |error| ProblemReason::CertificateError.obstacle(format!("cannot use {}: {error:#}", Rotation::key()));
        let ca = ca.followed_by(bridge.unwrap_or_default()).map_err(damaged)?;
        keys::issued(cluster, SERVING_SECRET, &ca, &keys::service_identity(cluster, GATEWAY, GATEWAY, hosts), plan)
    }

    fn supplied(
        &self,
        cluster: &ClusterView,
        name: &str,
        hosts: &[String],
        plan: &mut Plan,
    ) -> Result<(Keypair, Trust), Obstacle> {
        let pair = keys::supplied(cluster, name, "spec.servingSecretName")?;
        let problem = |what: String| {
            ProblemReason::CertificateError.because(format!("the certificate in the Secret {name} {what}"))
        };
        let identity = pair.chain.identity();
        if let Some(host) = hosts.first().filter(|host| !identity.covers(host)) {
            return Err(Obstacle::Problem(problem(format!("does not name {host}: issue one that does"))));
        }
        let advice = "issue one that does, or stop serving that name (spec.additionalNames, `servalctl endpoint drop`)";
        let unnamed = hosts.iter().filter(|host| !identity.covers(host));
        plan.problems.extend(unnamed.map(|host| problem(format!("does not name {host}: {advice}"))));

        let taught = Certificates::parse(&self.rotation.new.pem().unwrap_or_default());
        if self.rotation.stage == RotationStage::ServeNew && !taught.is_ok_and(|taught| taught.vouch_for(&pair.chain)) {
            let what = "is not from the CA that hosts have learnt: run `servalctl ca undo`";
            return Err(Obstacle::Problem(problem(what.to_owned())));
        }
        // A change that is undone goes back to that pair, and a lost CA could not issue it again.
        if self.rotation.stage == RotationStage::Done {
            plan.remove(cluster.key(kinds::SECRET, names::SERVING_SECRET));
        }
        let secret = cluster.find::<Secret>(&cluster.key(kinds::SECRET, name))?;
        let pins = secret.and_then(|secret| pki::pins_of(&secret, &pair));
        Ok((pair, pins.unwrap_or_default()))
    }
}
