//! The exchange of statuses on a shared-memory lane, which concerns both of its directions.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::header::{ATTENTION, HAS_LEFT, HAS_NEW_STATUS, Header, READING, SENDING, TCP_START};
use super::reader::Reader;
use super::writer::Writer;
use crate::proto::lane::shared::Shared;
use crate::proto::lane::status::{LaneStatus, OPEN, SenderStatus, Stage};
use crate::proto::lane::view::{Health, View};

pub struct End<'a, S> {
    pub memory: S,
    pub writer: &'a mut Writer,
    pub reader: &'a mut Reader,
}

impl<S: Shared> End<'_, S> {
    /// Publishes that this end sends on TCP and would take a round. An offer says so at once, which lets the peer grant
    /// one as soon as it has joined.
    pub fn announce(memory: &S, header: Header) {
        let status = SenderStatus { stage: Stage::Idle, ..SenderStatus::default() };
        memory.store(header.mine(SENDING), status.to_word(0), Relaxed);
    }

    /// This end will not use the lane again. The caller must then wake the peer.
    pub fn leave(memory: &S, header: Header) {
        memory.set_bits(header.theirs(ATTENTION), HAS_NEW_STATUS | HAS_LEFT);
    }

    pub fn view(&mut self) -> View {
        let Self { memory, writer, reader } = self;
        let attention = writer.header.mine(ATTENTION);
        if memory.load(attention, Acquire) & HAS_NEW_STATUS != 0 {
            reader.is_deserted |= memory.clear_bits(attention, HAS_NEW_STATUS) & HAS_LEFT != 0;
        }
        let word = reader.look_for_data(memory);
        let sending = SenderStatus::parse(word, memory.load(writer.header.theirs(TCP_START), Relaxed));
        let peer = LaneStatus { sending: sending.unwrap_or_default(), reading: writer.look_for_room(memory) };
        reader.is_spoiled |= sending.is_none() || writer.is_spoiled();
        reader.has_news = false;
        let health = match (reader.is_spoiled, reader.is_deserted) {
            (true, _) => Health::Broken,
            (false, true) => Health::Deserted,
            (false, false) => Health::Up,
        };
        let has_unread = reader.unread(memory, 0) > 0;
        View {
            is_delivered: true,
            peer,
            health,
            has_path: true,
            has_pending: has_unread,
            has_unread,
            is_immediate: true,
        }
    }

    /// The caller must then wake the peer, unless the status can wait for the peer's next call.
    pub fn publish(&mut self, status: LaneStatus) {
        let header = self.writer.header;
        self.writer.publish(&self.memory, status.sending);
        self.reader.publish(&self.memory, status.reading);
        // Here a sender needs no answer, because it can freeze the reader itself.
        if status.sending.stage == Stage::Leaving {
            self.memory.clear_bits(header.theirs(READING), OPEN);
        }
        self.memory.set_bits(header.theirs(ATTENTION), HAS_NEW_STATUS);
    }
}
