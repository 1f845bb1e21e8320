//! Work on many hosts or replicas, a few at a time.

use futures_util::{StreamExt, stream};

/// kube-controller-manager's rate limit is the bound on a long list of hosts, not this.
pub const PARALLEL: usize = 8;

/// The results are in the order of `items`. One that is slow keeps no other from starting.
pub async fn each<I, T>(items: impl IntoIterator<Item = I>, work: impl AsyncFn(I) -> T) -> Vec<T> {
    let numbered = stream::iter(items).enumerate().map(async |(number, item)| (number, work(item).await));
    let mut results: Vec<_> = numbered.buffer_unordered(PARALLEL).collect().await;
    results.sort_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
}
