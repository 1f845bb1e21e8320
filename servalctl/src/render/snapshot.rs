//! The parts of a cluster that a plan has asked for, each read once.

use std::{cell::RefCell, collections::HashMap, hash::Hash, sync::Arc};

use anyhow::Result;
use futures_util::future::join_all;
use serval_k8s::{
    api::{Api, ApiFailure},
    kinds::{Kind, ObjectKey},
    object::Object,
};
use serval_plan::{Inputs, ReadError, names};

/// A question that is new gets [`ReadError::Pending`], until [`Snapshot::fetch`] has its answer.
struct Answers<Q, A>(RefCell<HashMap<Q, Result<A, ReadError>>>);

impl<Q: Clone + Eq + Hash, A: Clone> Answers<Q, A> {
    fn get(&self, question: &Q) -> Result<A, ReadError> {
        self.0.borrow_mut().entry(question.clone()).or_insert(Err(ReadError::Pending)).clone()
    }

    async fn fill(&self, ask: impl AsyncFn(&Q) -> Result<A, ApiFailure>) {
        let mut answers = self.0.take();
        let open = answers.iter_mut().filter(|(_, answer)| matches!(answer, Err(ReadError::Pending)));
        // Side by side, so that a server that hangs costs one deadline and not one for each question.
        join_all(open.map(async |(question, answer)| *answer = ask(question).await.map_err(ReadError::from))).await;
        self.0.replace(answers);
    }
}

pub struct Snapshot {
    api: Api,
    objects: Answers<ObjectKey, Option<Arc<Object>>>,
    host_counts: Answers<Kind, i64>,
}

impl Snapshot {
    pub async fn connect() -> Result<Self> {
        let api = Api::connect(names::CLI).await?;
        Ok(Self { api, objects: Answers(RefCell::default()), host_counts: Answers(RefCell::default()) })
    }

    /// Reads whatever has been asked for since the last call. Every request has its own deadline.
    pub async fn fetch(&self) {
        let objects = self.objects.fill(async |key| Ok(self.api.look_up(key).await?.map(Arc::new)));
        let (label, value) = names::HOST_SELECTOR;
        let selector = format!("{label}={value}");
        let host_counts = self.host_counts.fill(async |kind| self.api.count(*kind, None, &selector).await);
        tokio::join!(objects, host_counts);
    }
}

impl Inputs for Snapshot {
    fn get(&self, key: &ObjectKey) -> Result<Option<Arc<Object>>, ReadError> {
        self.objects.get(key)
    }

    fn count_hosts(&self, kind: Kind) -> Result<i64, ReadError> {
        self.host_counts.get(&kind)
    }
}
