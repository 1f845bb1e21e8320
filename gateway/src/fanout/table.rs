//! A worker's streams by key, with whose turn it is and whose timer is due.

use std::time::Instant;

use serval_protocol::{Now, server::CloseReason};
use slab::Slab;

use super::{
    mail::StreamId,
    schedule::{Schedule, SendQueue, Spent},
    stream::{HostStream, StreamEnd, Turn},
};
use crate::driver::SocketKey;

#[derive(Default)]
pub struct StreamTable {
    /// `None` for a stream that has ended, whose key stays taken until its socket is detached.
    streams: Slab<Option<HostStream>>,
    /// By key, apart from the streams so that a tick reads little memory. Its length is the number of keys.
    deadlines: Vec<Option<Instant>>,
    ended: Vec<(SocketKey, HostStream, StreamEnd)>,
    last_closed: SocketKey,
    pub schedule: Schedule,
}

impl StreamTable {
    pub fn len(&self) -> usize {
        self.streams.len()
    }

    /// Every stream's key is below this.
    pub fn keys(&self) -> usize {
        self.deadlines.len()
    }

    pub fn next_key(&self) -> SocketKey {
        self.streams.vacant_key()
    }

    pub fn insert(&mut self, stream: HostStream) {
        if self.streams.insert(Some(stream)) == self.deadlines.len() {
            self.deadlines.push(None);
            self.schedule.key_added();
        }
    }

    pub fn get(&mut self, key: SocketKey) -> Option<&mut HostStream> {
        self.streams.get_mut(key)?.as_mut()
    }

    /// `None` if the stream has ended, whoever has its key now.
    pub fn holder(&mut self, ticket: StreamId) -> Option<&mut HostStream> {
        self.get(ticket.key).filter(|stream| stream.ticket == ticket)
    }

    pub fn sweep(&mut self) {
        self.schedule.sweep(self.deadlines.len());
    }

    /// Gives a stream a turn, as soon as its socket has room.
    pub fn wake(&mut self, queue: SendQueue, key: SocketKey) {
        let Some(stream) = self.get(key) else { return };
        match (stream.turn, stream.session.closed()) {
            (Turn::Idle, _) => {
                stream.turn =
                    if queue == SendQueue::Bulk && stream.session.is_in_sync() { Turn::Behind } else { Turn::Queued };
                self.schedule.push(queue, key);
            }
            (Turn::AwaitingRoom, Some(close)) => {
                let end = StreamEnd::Session(close.clone());
                self.end(key, end);
            }
            _ => {}
        }
    }

    /// Leaves a stream in the bulk queue to that queue alone, so that no broadcast waits for it.
    pub fn exclude_from_sweeps(&mut self, key: SocketKey) {
        if let Some(stream) = self.get(key).filter(|stream| stream.turn == Turn::Behind) {
            stream.turn = Turn::Queued;
        }
    }

    /// The outer `None` ends the round. The inner one is a visit to a key that has no turn now.
    pub fn next(&mut self, spent: Spent) -> Option<Option<SocketKey>> {
        let (queue, key) = self.schedule.next(spent, self.deadlines.len())?;
        // A queue can name a key whose stream has since been replaced.
        let expected = if queue == SendQueue::Sweep { Turn::Idle } else { Turn::Queued };
        match self.get(key) {
            Some(stream) if [expected, Turn::Behind].contains(&stream.turn) => {
                stream.turn = Turn::Sending;
                return Some(Some(key));
            }
            // A stalled stream gets no turn, in which it would notice that its delivery has been taken back.
            Some(stream) if stream.turn == Turn::AwaitingRoom => {
                stream.session.release_abandoned();
                self.wake(SendQueue::Urgent, key);
            }
            _ => {}
        }
        Some(None)
    }

    /// Ends a stream's turn.
    pub fn rest(&mut self, key: SocketKey, turn: Turn) {
        self.get(key).into_iter().for_each(|stream| stream.turn = turn);
        self.note_deadline(key);
    }

    /// `received` says whether the input gave the stream something to send.
    pub fn after_input(&mut self, key: SocketKey, received: Result<bool, StreamEnd>) {
        self.note_deadline(key);
        match received {
            Ok(true) => self.wake(SendQueue::Urgent, key),
            Ok(false) => {}
            Err(end) => self.end(key, end),
        }
    }

    fn note_deadline(&mut self, key: SocketKey) {
        self.deadlines[key] = self.get(key).map(|stream| stream.session.deadline());
    }

    pub fn tick(&mut self, now: Now) {
        for key in 0..self.deadlines.len() {
            if self.deadlines[key].is_some_and(|deadline| deadline <= now.instant) {
                self.get(key).into_iter().for_each(|stream| stream.session.tick(now));
                self.after_input(key, Ok(true));
            }
        }
    }

    /// Closes up to `count` of the streams that are `chosen`.
    pub fn close_some(&mut self, mut count: usize, reason: &CloseReason, chosen: impl Fn(&HostStream) -> bool) {
        for _ in 0..self.deadlines.len() {
            if count == 0 {
                return;
            }
            // A host that comes straight back gets the key that it left, and must not be the next to go again.
            let key = (self.last_closed + 1) % self.deadlines.len();
            self.last_closed = key;
            if let Some(stream) = self.get(key).filter(|stream| stream.session.closed().is_none() && chosen(stream)) {
                stream.session.close(reason.clone());
                self.wake(SendQueue::Urgent, key);
                count -= 1;
            }
        }
    }

    pub fn streams(&mut self) -> impl Iterator<Item = &mut HostStream> {
        self.streams.iter_mut().filter_map(|(_, stream)| stream.as_mut())
    }

    pub fn end(&mut self, key: SocketKey, end: StreamEnd) {
        if let Some(stream) = self.streams.get_mut(key).and_then(Option::take) {
            self.deadlines[key] = None;
            self.ended.push((key, stream, end));
        }
    }

    pub fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    /// Frees the key of a stream that has ended.
    pub fn pop_ended(&mut self) -> Option<(SocketKey, HostStream, StreamEnd)> {
        self.ended.pop().inspect(|(key, ..)| _ = self.streams.remove(*key))
    }
}
