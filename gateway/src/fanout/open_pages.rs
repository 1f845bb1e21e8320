//! The pages of flows that a worker's hosts have been asked for.

use std::{collections::BTreeMap, time::Instant};

use super::mail::{PageOutcome, PageRequest, StreamId};

#[derive(Default)]
pub struct OpenPages {
    /// By the number of the question, each with when that was asked.
    requests: BTreeMap<u64, (PageRequest, Instant)>,
    asked: u64,
}

impl OpenPages {
    /// Returns the number for its question.
    pub fn add(&mut self, request: PageRequest) -> u64 {
        self.asked += 1;
        self.requests.insert(self.asked, (request, Instant::now()));
        self.asked
    }

    pub fn answer(&mut self, number: u64, page: &[u8]) {
        let Some((PageRequest { room, reply, .. }, asked)) = self.requests.remove(&number) else { return };
        let outcome = match room.try_acquire_many_owned(page.len().try_into().unwrap_or(u32::MAX)) {
            Ok(room) => PageOutcome::Page { page: page.to_vec(), took: asked.elapsed(), room },
            Err(_) => PageOutcome::NoRoom,
        };
        let _ = reply.send(outcome);
    }

    /// Ends each request that is late, or whose asker or stream has gone. Returns the questions to withdraw.
    pub fn give_up(&mut self, now: Instant, mut is_open: impl FnMut(StreamId) -> bool) -> Vec<(u64, StreamId)> {
        let is_late = |request: &PageRequest, asked: Instant| asked + request.patience <= now;
        let ended = self.requests.extract_if(.., |_, (request, asked)| {
            is_late(request, *asked) || request.reply.is_closed() || !is_open(request.stream)
        });
        let end = |(number, (request, asked)): (u64, (PageRequest, Instant))| {
            if is_late(&request, asked) {
                let _ = request.reply.send(PageOutcome::Late);
            }
            (number, request.stream)
        };
        ended.map(end).collect()
    }
}
