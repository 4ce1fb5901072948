//! SDP's transfer of a large write by RDMA read. The socket layer does the waiting.

use super::Connection;

/// For less, data messages are cheaper than waiting a round trip.
const LEAST_LOAN: usize = 256 << 10;
/// After a loan that was not read to its end, this much is sent as data before the next.
const PAUSE: u64 = 4 << 20;

impl Connection {
    pub(super) fn start_loan(&self, data: &[u8]) -> bool {
        let [_, sent] = self.card.fast();
        data.len() >= LEAST_LOAN
            && self.update(|inner| {
                let may_lend = sent >= inner.next_loan;
                let len = inner.stream.sdp().filter(|_| may_lend).map_or(0, |stream| stream.lend(data));
                if len > 0 {
                    (inner.loan_len, inner.is_blocked) = (len, true);
                }
                len > 0
            })
    }

    pub(super) fn finish_loan(&self, is_late: bool) -> Option<usize> {
        self.update(|inner| {
            let stream = inner.stream.sdp()?;
            let taken = if is_late { stream.commit_loan() } else { stream.poll_loan()? };
            self.card.count(true, taken);
            if taken < inner.loan_len {
                inner.next_loan = self.card.fast()[1] + PAUSE;
            }
            Some(taken)
        })
    }
}
