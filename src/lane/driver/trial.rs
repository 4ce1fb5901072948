//! The writer's part in a challenge. `proto::lane::chain::challenge` explains it.

use super::state::Driver;
use crate::lane::link::Trial;
use crate::lane::traffic::Way;
use crate::sys::tcp;

impl Driver {
    fn trial(&mut self) -> Option<&mut dyn Trial> {
        self.rendezvous.as_mut()?.trial()
    }

    /// Whether the coming write should have a question.
    pub fn has_question(&mut self) -> bool {
        let written = self.tcp.traffic.moved(Way::Out);
        self.trial().is_some_and(|trial| trial.may_toss(written))
    }

    /// Asks the peer, once the kernel has sent all that was written. Returns false until then.
    pub fn try_to_ask(&mut self) -> bool {
        if self.trial().is_none() {
            return true;
        }
        let has_all_left = || tcp::unsent(self.tcp.fd()) == Ok(0);
        if !has_all_left() {
            self.tcp.push();
        }
        let (is_ready, written) = (has_all_left(), self.tcp.traffic.moved(Way::Out));
        if let (Some(trial), true) = (self.trial(), is_ready) {
            trial.ask(written);
        }
        is_ready
    }

    pub fn awaits_answer(&mut self) -> bool {
        self.step();
        self.trial().is_some_and(|trial| trial.awaits_answer())
    }

    pub fn give_up_question(&mut self) {
        if let Some(trial) = self.trial() {
            trial.give_up_question();
        }
    }
}
