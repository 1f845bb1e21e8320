//! A set that keeps only its least members.

/// It holds the same whatever the order in which its members came.
#[derive(Debug, Clone)]
pub(crate) struct Few<T, const N: usize> {
    least: Vec<T>,
    has_more: bool,
}

impl<T, const N: usize> Default for Few<T, N> {
    fn default() -> Self {
        Self { least: Vec::new(), has_more: false }
    }
}

impl<T: Ord, const N: usize> FromIterator<T> for Few<T, N> {
    fn from_iter<I: IntoIterator<Item = T>>(members: I) -> Self {
        let mut few = Self::default();
        members.into_iter().for_each(|member| few.insert(member));
        few
    }
}

impl<T: Ord, const N: usize> Few<T, N> {
    pub(crate) fn insert(&mut self, member: T) {
        if let Err(place) = self.least.binary_search(&member) {
            self.least.reserve_exact(1);
            self.least.insert(place, member);
            self.has_more |= self.least.len() > N;
            self.least.truncate(N);
        }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.has_more |= other.has_more;
        other.least.into_iter().for_each(|member| self.insert(member));
    }

    pub(crate) fn kept(&self) -> &[T] {
        &self.least
    }

    pub(crate) fn has_more(&self) -> bool {
        self.has_more
    }

    /// `a, b` or `a, b and more`. `None` if it is empty.
    pub(crate) fn listed(&self, show: impl Fn(&T) -> String) -> Option<String> {
        let shown = Vec::from_iter(self.least.iter().map(show)).join(", ");
        (!self.least.is_empty()).then(|| if self.has_more { shown + " and more" } else { shown })
    }
}
