//! The looks at the replicas.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use serval_explain::Progress;
use serval_fleet::replicas::{self, Replica};
use serval_k8s::api::{Api, Failure};
use serval_listing::{Delivery, Receipt, Standing};
use tokio::time::{Instant, sleep, timeout_at};

use super::{goal::Goal, tally::Tally};
use crate::fleet::inspector::{Inspector, unanswered};

/// What is known of one replica.
#[derive(Default)]
pub struct Follower {
    /// A moment at which it had the goal.
    moment: Option<String>,
    /// Until then: how it stood at the last look, and what it lacked.
    lack: Option<(Progress, String)>,
    /// From [`look_ahead`]: how it stood before the goal was known, and a moment before that.
    early: Option<(Standing<Progress>, Progress)>,
    receipts: Vec<Receipt>,
}

pub struct Watch<'a> {
    pub api: &'a Api,
    pub inspector: Inspector,
    pub goal: Goal,
    pub followers: HashMap<String, Follower>,
    pub tally: Tally,
    /// Why the last look did not cover every replica. Before the first look, that is the reason.
    pub failures: Vec<String>,
    /// The objects of the goal that Typha discards.
    pub discarded: BTreeSet<String>,
    /// When a replica last reached the goal. Its hosts are about to confirm then.
    pub advanced: Instant,
}

/// The API server can take seconds to list the goal. A replica that turns out to have it has probed its hosts by then.
pub async fn look_ahead(inspector: &Inspector, pause: Duration, until: Instant) -> HashMap<String, Follower> {
    let look = async |replica: &str| {
        let earlier: Standing<Progress> = inspector.ask(replica, "/progress", &[]).await?;
        sleep(pause).await;
        let standing: Standing<Progress> = inspector.ask(replica, "/progress", &[]).await?;
        inspector.ask::<Delivery>(replica, "/delivery", &[("moment", &standing.moment)]).await?;
        Ok((standing, earlier.progress))
    };
    let ask = async |replica: &Replica| timeout_at(until, look(&replica.name)).await.ok().transpose();
    let looks = of_each(inspector.replicas.iter().collect(), ask).await.into_iter();
    looks
        .map(|(it, early)| (it.name.clone(), Follower { early: early.ok().flatten(), ..Follower::default() }))
        .collect()
}

impl Watch<'_> {
    pub async fn look(&mut self) -> Result<()> {
        self.inspector.find_replicas().await?;
        let Self { api, inspector, goal, followers, tally, discarded, advanced, .. } = self;
        followers.retain(|name, _| inspector.replicas.iter().any(|replica| replica.name == *name));
        for follower in followers.values_mut() {
            let Some((standing, earlier)) = follower.early.take() else { continue };
            discarded.extend(goal.discarded(&standing.progress));
            match goal.lack(api, &standing, Some(&earlier)).await? {
                None => follower.moment = Some(standing.moment),
                Some(lack) => follower.lack = Some((standing.progress, lack)),
            }
        }
        let lacking =
            inspector.replicas.iter().filter(|it| followers.get(&it.name).is_none_or(|it| it.moment.is_none()));
        let ask = async |replica: &Replica| inspector.ask::<Standing<Progress>>(&replica.name, "/progress", &[]).await;
        for (replica, standing) in of_each(lacking.collect(), ask).await {
            let follower = followers.entry(replica.name.clone()).or_default();
            let (lack, standing) = match standing {
                Ok(standing) => (goal.lack(api, &standing, follower.lack.as_ref().map(|it| &it.0)).await?, standing),
                Err(failure) => (Some(failure.message), Standing::default()),
            };
            discarded.extend(goal.discarded(&standing.progress));
            if lack.is_none() {
                (follower.moment, *advanced) = (Some(standing.moment), Instant::now());
            }
            follower.lack =
                lack.map(|lack| (standing.progress, format!("the replica {} is behind: {lack}", replica.name)));
        }

        let ask = async |replica: &Replica| {
            let moment = followers[&replica.name].moment.as_deref().unwrap_or_default();
            inspector.ask::<Delivery>(&replica.name, "/delivery", &[("moment", moment)]).await
        };
        let (mut failures, mut overdue) = (Vec::new(), Vec::new());
        for (replica, delivery) in of_each(inspector.replicas.iter().collect(), ask).await {
            let follower = followers.entry(replica.name.clone()).or_default();
            follower.receipts.clear();
            match delivery {
                Ok(Delivery { knows_moment, hosts }) => {
                    follower.receipts = hosts;
                    // Its process may have restarted.
                    follower.moment.take_if(|_| !knows_moment);
                }
                Err(failure) if replica.is_overdue => overdue.push(unanswered(&replica.name, &failure)),
                Err(failure) => failures.push(unanswered(&replica.name, &failure)),
            }
        }
        tally.note(followers.values().map(|it| (&it.receipts[..], it.lack.as_ref().map(|(_, lack)| &**lack))));
        // A pod on a node that has died is listed for ever. It matters only while it may still have a host.
        failures.extend(overdue.into_iter().filter(|_| !tally.gone().is_empty()));
        // With no host to be behind, an object that never arrives must still be named.
        if tally.behind().is_empty() && followers.values().all(|it| it.moment.is_none()) {
            failures.extend(followers.values().find_map(|it| Some(it.lack.as_ref()?.1.clone())));
        }
        self.failures = failures;
        Ok(())
    }
}

async fn of_each<T>(
    replicas: Vec<&Replica>,
    ask: impl AsyncFn(&Replica) -> Result<T, Failure>,
) -> Vec<(&Replica, Result<T, Failure>)> {
    stream::iter(replicas)
        .map(async |replica| (replica, ask(replica).await))
        .buffered(replicas::PARALLEL)
        .collect()
        .await
}
