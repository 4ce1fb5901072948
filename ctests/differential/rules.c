/* Every difference that the tester accepts is one rule here, with its reason. */
#include "rules.h"

#include <sys/epoll.h>
#include <sys/socket.h>

static const step *step_of(const comparison *c)
{
    return &c->subject->steps[c->call].step;
}

/* Returns the step in which the call's epoll set was last waited on, or -1. */
static int previous_wait(const comparison *c)
{
    const observation *steps = c->reference->steps;
    int i = c->call - 1;
    while (i >= 0 && !(has(&steps[i].step, LISTS_EVENTS) && steps[i].outcome.status != SKIPPED &&
                       steps[i].outcome.result.value >= 0 && steps[i].epoll_set == steps[c->call].epoll_set))
        i--;
    return i;
}

/* Says whether an end may have moved between TCP and a lane since its epoll set was last waited on. */
static bool may_have_changed_path(const comparison *c, int end)
{
    const observation *steps = c->subject->steps;
    int newest = c->subject->count - 1, since = previous_wait(c);
    if (since < 1)
        return true;
    /* A change takes a moment, so one that began before that wait counts until a write has shown the lane in use. */
    bool has_seen_lane = false;
    for (int i = newest; i > 0; i--) {
        const step *s = &steps[i].step;
        const kernel_socket *after = &steps[i].sockets[end], *before = &steps[i - 1].sockets[end];
        if (has_seen_lane && i < since)
            return false;
        bool is_plain = has(s, OBSERVES | READS | WRITES) && s->operation->group != STDIO && !is(s, "recvmmsg");
        if (steps[i].outcome.status != SKIPPED && !is_plain)
            return true;
        if (after->data_segments_in != before->data_segments_in || after->data_segments_out != before->data_segments_out)
            return true;
        has_seen_lane |= i < since && steps[i].took_lane && END_OF(s->slot) == PEER(end);
    }
    return true;
}

static bool lists_entry(const result *r, int entry)
{
    for (int i = 0; i < r->detail_count; i++)
        if (EVENT_ENTRY(r->details[i]) == entry)
            return true;
    return false;
}

/*
 * When a connection changes path, an EPOLLET entry that is still ready may be reported once more. epoll(7) allows
 * that: a program must be ready for an event that brings nothing new. That event may end a blocked wait just before
 * the FIN arrives for which the path has changed, and the runs are then out of step.
 */
static void extra_edge_at_path_change(comparison *c)
{
    if (!has(step_of(c), LISTS_EVENTS) || c->got.value < 0)
        return;
    int kept = 0;
    for (int i = 0; i < c->got.detail_count; i++) {
        int entry = EVENT_ENTRY(c->got.details[i]);
        bool may_be_extra = entry & ENTRY_IS_EDGE && may_have_changed_path(c, END_OF(entry & ENTRY_SLOT));
        bool has_blocked = c->call < c->subject->count - 1;
        if (may_be_extra && has_blocked && c->expected.detail_count == 1 && c->expected.details[0] == (c->got.details[i] | EPOLLRDHUP)) {
            c->parts_ways |= !(c->got.details[i] & EPOLLRDHUP);
            c->got.details[i] |= EPOLLRDHUP;
        }
        if (!may_be_extra || lists_entry(&c->expected, entry))
            c->got.details[kept++] = c->got.details[i];
    }
    c->got.value = c->got.detail_count = kept;
}

/* Says whether both runs have reported an entry as writable, and nothing since could have made that news again. */
static bool is_known_writable(const comparison *c, int entry)
{
    for (int i = c->subject->count - 2; i >= 0; i--) {
        const observation *seen = &c->subject->steps[i];
        if (seen->outcome.status == SKIPPED)
            continue;
        if (is(&seen->step, "drain") || (seen->step.operation->group == EPOLL && has(&seen->step, ON_SOCKET) && seen->step.slot == (entry & ENTRY_SLOT)))
            return false;
        for (int event = 0; has(&seen->step, LISTS_EVENTS) && event < seen->outcome.result.detail_count; event++) {
            long detail = seen->outcome.result.details[event];
            if (EVENT_ENTRY(detail) == entry && detail & EPOLLOUT && seen->epoll_set == c->subject->steps[c->call].epoll_set)
                return true;
        }
    }
    return false;
}

/*
 * Linux wakes an EPOLLET entry when bytes arrive. If the program reads them before it waits, Linux reports what else
 * is true, which is an EPOLLOUT that the program has had already. rsock may leave that out. It may leave out no other edge.
 */
static void repeated_writable_edge(comparison *c)
{
    if (!has(step_of(c), LISTS_EVENTS) || c->expected.value < 0)
        return;
    int kept = 0;
    for (int i = 0; i < c->expected.detail_count; i++) {
        long detail = c->expected.details[i];
        int entry = EVENT_ENTRY(detail);
        if (!(entry & ENTRY_IS_EDGE) || detail != EVENT_DETAIL(entry, EPOLLOUT) || lists_entry(&c->got, entry) || !is_known_writable(c, entry))
            c->expected.details[kept++] = detail;
    }
    c->expected.value = c->expected.detail_count = kept;
}

static int compare_details(const void *a, const void *b)
{
    return (*(const long *)a > *(const long *)b) - (*(const long *)a < *(const long *)b);
}

/* Says whether the set was empty at its last wait, and only writes have happened since, all by the same path. */
static bool has_only_arrivals(const comparison *c)
{
    int since = previous_wait(c), on_lanes = 0, writes = 0;
    if (since < 0 || c->reference->steps[since].outcome.status != RETURNED || c->reference->steps[since].outcome.result.value != 0)
        return false;
    for (int i = since + 1; i < c->call; i++) {
        const observation *seen = &c->subject->steps[i];
        if (seen->outcome.status == SKIPPED)
            continue;
        if (!has(&seen->step, WRITES) || seen->outcome.status != RETURNED)
            return false;
        writes++;
        on_lanes += seen->took_lane;
    }
    return on_lanes == writes;
}

/*
 * Sockets must be listed in the order in which their bytes arrived on lanes. Any other order that Linux shows comes
 * from the history of its ready list, from the order in which it wakes two entries for one socket, or from a race
 * between two paths, and no program can count on it.
 */
static void epoll_order_without_arrivals(comparison *c)
{
    if (!has(step_of(c), LISTS_EVENTS) || c->got.detail_count != c->expected.detail_count)
        return;
    for (int i = 0; i < c->got.detail_count && has_only_arrivals(c); i++)
        if (END_OF(EVENT_ENTRY(c->got.details[i]) & ENTRY_SLOT) != END_OF(EVENT_ENTRY(c->expected.details[i]) & ENTRY_SLOT))
            return;
    qsort(c->expected.details, c->expected.detail_count, sizeof(long), compare_details);
    qsort(c->got.details, c->got.detail_count, sizeof(long), compare_details);
}

static void remove_event(result *r, int index)
{
    memmove(&r->details[index], &r->details[index + 1], (--r->detail_count - index) * sizeof *r->details);
    r->value--;
}

/* Says whether an end's peer has died, or was closed where no hook saw it, after the step `since`. */
static bool has_lost_peer_since(const comparison *c, int end, int since)
{
    for (int i = since + 1; i < c->call; i++) {
        const observation *seen = &c->subject->steps[i];
        if (is(&seen->step, "close_and_open") ? END_OF(seen->step.slot) == PEER(end) : seen->outcome.status == DIED && seen->holds[PEER(end)])
            return true;
    }
    return false;
}

/*
 * A wait that has other events may leave out an entry that is just changing path, as one with little room would. The
 * rule takes only level-triggered entries that the wait before has reported, and entries whose peer has been lost since
 * then. Linux does not repeat an edge or a one-shot event, so the runs are then out of step.
 */
static void entry_skipped_at_path_change(comparison *c)
{
    if (!has(step_of(c), LISTS_EVENTS) || c->got.value <= 0)
        return;
    int since = previous_wait(c);
    for (int i = c->expected.detail_count - 1; i >= 0; i--) {
        int entry = EVENT_ENTRY(c->expected.details[i]), end = END_OF(entry & ENTRY_SLOT);
        bool was_listed = since >= 0 && lists_entry(&c->subject->steps[since].outcome.result, entry);
        bool is_edge = entry & ENTRY_IS_EDGE;
        bool is_changing = was_listed && !is_edge ? may_have_changed_path(c, end) : has_lost_peer_since(c, end, since);
        if (is_changing && !lists_entry(&c->got, entry)) {
            c->parts_ways |= is_edge || !was_listed;
            remove_event(&c->expected, i);
        }
    }
}

/*
 * Linux goes on reporting a closed descriptor for as long as another process holds its socket. After a close that no hook
 * saw, rsock has no descriptor through which to put the entry back, and does not report it. The process could not use it.
 */
static void entry_of_descriptor_closed_unseen(comparison *c)
{
    if (!has(step_of(c), LISTS_EVENTS) || c->got.value < 0)
        return;
    for (int i = c->expected.detail_count - 1; i >= 0; i--) {
        int entry = EVENT_ENTRY(c->expected.details[i]), end = END_OF(entry & ENTRY_SLOT);
        bool was_closed_unseen = false;
        for (int j = 0; j < c->call; j++) {
            const step *s = &c->subject->steps[j].step;
            was_closed_unseen |= is(s, "close_and_open") && s->slot == (entry & ENTRY_SLOT) && s->process == step_of(c)->process;
        }
        if (was_closed_unseen && !c->subject->steps[c->call].holds[end] && !lists_entry(&c->got, entry))
            remove_event(&c->expected, i);
    }
}

/* Removes POLLOUT, which has the value of EPOLLOUT, from the events of the ends whose lanes are nearly full. */
static void forget_writability(comparison *c, result *r)
{
    for (int i = r->detail_count - 1; i >= 0; i--) {
        int entry = EVENT_ENTRY(r->details[i]);
        if (!(r->details[i] & EPOLLOUT) || !c->subject->steps[c->call].blocks_near_full_lane[END_OF(entry & ENTRY_SLOT)])
            continue;
        c->parts_ways |= has(step_of(c), LISTS_EVENTS);
        r->details[i] &= ~(long)EPOLLOUT;
        if (r->details[i] == EVENT_DETAIL(entry, 0))
            remove_event(r, i);
        else if (is(step_of(c), "select") || is(step_of(c), "pselect"))
            r->value--;
    }
}

/*
 * A blocking socket may not be reported as writable while its lane is over three quarters full, as if its send buffer
 * were that small. A write would still succeed. A non-blocking socket has to be reported as on Linux.
 */
static void blocking_socket_near_full_lane(comparison *c)
{
    if (has(step_of(c), WATCHES_ALL) || is(step_of(c), "poll_one")) {
        forget_writability(c, &c->expected);
        forget_writability(c, &c->got);
    }
}

/* Says whether the call's end has written since its peer went with a process that died, or perhaps was closed unseen. */
static bool has_written_to_dead_peer(const comparison *c, bool counts_unseen_close)
{
    int end = END_OF(step_of(c)->slot);
    bool has_died = false;
    for (int i = 0; i < c->call; i++) {
        const observation *seen = &c->subject->steps[i];
        if (has_died && END_OF(seen->step.slot) == end && seen->bytes_written > 0)
            return true;
        has_died |= seen->outcome.status == DIED && seen->holds[PEER(end)];
        has_died |= counts_unseen_close && is(&seen->step, "close_and_open") && seen->outcome.status == RETURNED && END_OF(seen->step.slot) == PEER(end);
    }
    return false;
}

/* Says whether the call's peer has gone with a process that died. */
static bool has_dead_peer(const comparison *c)
{
    bool has_died = false;
    for (int i = 0; i < c->call; i++)
        has_died |= c->subject->steps[i].outcome.status == DIED && c->subject->steps[i].holds[PEER(END_OF(step_of(c)->slot))];
    return has_died;
}

/*
 * A lane notices its peer's death a moment after the FIN or the reset. A write in that moment is accepted, and counts
 * as bytes that the peer left unread, as it would if the two had crossed on a network. The stream then ends with ECONNRESET,
 * and TCP_INFO counts the write and no FIN. It also counts a write that crosses a close which no hook saw.
 */
static void write_that_crosses_death(comparison *c)
{
    bool has_ended = has(step_of(c), WRITES) ? c->expected.error == EPIPE : !c->expected.error;
    bool has_same_bytes = MAX(c->expected.value, 0) == MAX(c->got.value, 0) && !c->got.has_wrong_bytes;
    bool is_reset = c->got.error == ECONNRESET && has(step_of(c), WRITES | READS) && has_ended && has_same_bytes;
    bool reports_reset = is(step_of(c), "getsockopt") && argument_of(step_of(c)) == SO_ERROR &&
                         c->expected.details[0] == EPIPE && c->got.details[0] == ECONNRESET;
    bool is_accepted = has(step_of(c), WRITES) && c->expected.value < 0 && c->got.value > 0;
    bool counts_it = is(step_of(c), "TCP_INFO");
    if (((is_reset || reports_reset || counts_it) && has_written_to_dead_peer(c, counts_it)) || (is_accepted && has_dead_peer(c))) {
        c->got = c->expected;
        c->parts_ways = true;
    }
}

/*
 * A program that has been refused on a connection and writes on copes with that. For the next 2 s it is refused as soon
 * as a lane that cannot grow is full, so that a long transfer stays on the lane.
 */
static void full_lane_after_refusal(comparison *c)
{
    bool was_refused = false, is_short = c->got.value < c->expected.value && (c->got.value >= 0 || c->got.error == EAGAIN);
    for (int i = 0; i < c->call; i++) {
        const observation *seen = &c->subject->steps[i];
        was_refused |= has(&seen->step, CONGESTS) && seen->outcome.status != SKIPPED && END_OF(seen->step.slot) == END_OF(step_of(c)->slot);
    }
    if (has(step_of(c), WRITES) && is_short && was_refused) {
        c->got = c->expected;
        c->parts_ways = true;
    }
}

/*
 * The kernel cannot be given a one-shot entry that has already fired. So in a set that is kept across exec, one that
 * fired on a lane may report a hang-up, even if the exec fails.
 */
static void fired_one_shot_after_exec(comparison *c)
{
    bool has_execed = false;
    for (int i = 0; i < c->call; i++)
        has_execed |= is(&c->subject->steps[i].step, "exec") || is(&c->subject->steps[i].step, "failed_exec");
    for (int i = c->got.detail_count - 1; i >= 0 && has(step_of(c), LISTS_EVENTS) && has_execed; i--) {
        int entry = EVENT_ENTRY(c->got.details[i]);
        bool is_hang_up = (c->got.details[i] & ~(long)(EPOLLHUP | EPOLLERR)) == EVENT_DETAIL(entry, 0), is_one_shot = false;
        for (int j = 0; j < c->call; j++) {
            const step *s = &c->subject->steps[j].step;
            is_one_shot |= s->operation->group == EPOLL && has(s, ON_SOCKET) && s->slot == (entry & ENTRY_SLOT) && argument_of(s) & EPOLLONESHOT;
        }
        if (is_hang_up && is_one_shot && !lists_entry(&c->expected, entry))
            remove_event(&c->got, i);
    }
}

/* Linux ends a blocked read of no bytes at any wake-up, even a signal with SA_RESTART. rsock waits for bytes. */
static void blocked_read_of_nothing(comparison *c)
{
    bool had_blocked = c->subject->steps[c->call].outcome.status == BLOCKED;
    if (has(step_of(c), READS) && has(step_of(c), SIZED) && step_of(c)->size == 0 && had_blocked && c->expected.value == 0 && c->got.value < 0) {
        c->got = c->expected;
        c->parts_ways = true;
    }
}

/* Says whether the call's process has had its socket from the start, with no exec, and nobody else has used it. */
static bool is_only_user(const comparison *c)
{
    int end = END_OF(step_of(c)->slot), process = step_of(c)->process;
    bool has_socket = false;
    for (int i = 0; i < c->call; i++) {
        const step *s = &c->subject->steps[i].step;
        if (c->subject->steps[i].outcome.status == SKIPPED)
            continue;
        if (is(s, "connect") && (END_OF(s->slot) == end || END_OF(s->slot) == PEER(end)))
            has_socket = process == (END_OF(s->slot) == end ? s->process : s->other);
        bool is_on_socket = has(s, ON_SOCKET) && END_OF(s->slot) == end;
        if ((is(s, "exec") && s->process == process) || (is_on_socket && (is(s, "pass") || (has(s, WRITES | READS) && s->process != process))))
            has_socket = false;
    }
    return has_socket;
}

/* TCP_INFO includes a lane's bytes only in the process that moved them, since only that has their count. */
static void byte_counts_in_another_process(comparison *c)
{
    if (is(step_of(c), "TCP_INFO") && c->got.value == 0 && !is_only_user(c))
        c->got = c->expected;
}

/* Says whether an end has been shut in some direction other than `spared`. */
static bool has_shut(const comparison *c, int end, int spared)
{
    for (int i = 0; i < c->call; i++) {
        const observation *seen = &c->subject->steps[i];
        if (is(&seen->step, "shutdown") && seen->outcome.status == RETURNED && END_OF(seen->step.slot) == end && argument_of(&seen->step) != spared)
            return true;
    }
    return false;
}

/* When rsock has put a lane's last bytes into a socket that was reset, TCP_INFO may count a FIN too many or too few. */
static void fin_counted_after_reset(comparison *c)
{
    bool is_closed = c->reference->steps[c->call].sockets[END_OF(step_of(c)->slot)].ending == CLOSED;
    if (!is(step_of(c), "TCP_INFO") || !is_closed)
        return;
    enum { RECEIVED = 0, ACKNOWLEDGED = 2 };
    if (c->expected.details[RECEIVED] == 0 && c->got.details[RECEIVED] == 1)
        c->got.details[RECEIVED] = 0;
    if (has_shut(c, END_OF(step_of(c)->slot), SHUT_RD) && c->got.details[ACKNOWLEDGED] == c->expected.details[ACKNOWLEDGED] - 1)
        c->got.details[ACKNOWLEDGED]++;
}

/*
 * After SHUT_RD the peer leaves the lane in any case, so its status no longer shows that it has shut down writing. If it
 * then dies with bytes unread, the reset is reported as ECONNRESET, where Linux gives the end of the stream and EPIPE.
 */
static void reset_after_both_shutdowns(comparison *c)
{
    int end = END_OF(step_of(c)->slot);
    if (!has(step_of(c), ON_SOCKET) || !has_shut(c, end, SHUT_WR) || !has_shut(c, PEER(end), SHUT_RD) || !has_lost_peer_since(c, end, -1))
        return;
    bool fails = c->got.error == ECONNRESET && (c->expected.value == 0 || c->expected.error == EPIPE);
    bool reports = is(step_of(c), "getsockopt") && c->got.details[0] == ECONNRESET && c->expected.details[0] == EPIPE;
    if (fails || reports) {
        c->got = c->expected;
        c->parts_ways = true;
    }
}

/* Says whether a process has died, or has closed its socket unseen, after it wrote to the end over a lane. */
static bool has_dead_lane_writer(const comparison *c, int end)
{
    bool has_written[PROCESSES] = {false}, has_died = false;
    for (int i = 0; i < c->subject->count; i++) {
        const observation *seen = &c->subject->steps[i];
        has_written[seen->step.process] |= seen->took_lane && END_OF(seen->step.slot) == PEER(end);
        bool is_unseen_close = is(&seen->step, "close_and_open") && END_OF(seen->step.slot) == PEER(end);
        has_died |= (seen->outcome.status == DIED || is_unseen_close) && has_written[seen->step.process];
    }
    return has_died;
}

/*
 * Until a lane has noticed its peer's death, a read that does not have to wait may be behind: it stops at the end of the dead writer's bytes
 * though an heir's follow, or after SHUT_RD it does not yet give the reset. Linux does both while those are in flight.
 */
static void read_that_crosses_death(comparison *c)
{
    if (!has(step_of(c), READS) || c->got.has_wrong_bytes || !has_dead_peer(c))
        return;
    int end = END_OF(step_of(c)->slot);
    bool has_died = false, has_heir = false;
    for (int i = 0; i < c->call; i++) {
        const observation *seen = &c->subject->steps[i];
        has_heir |= has_died && seen->bytes_written > 0 && END_OF(seen->step.slot) == PEER(end);
        has_died |= seen->outcome.status == DIED;
    }
    bool is_short = has_heir && has_dead_lane_writer(c, end) && c->got.value > 0 && c->got.value < c->expected.value;
    if (is_short || (has_shut(c, end, SHUT_WR) && c->expected.error == ECONNRESET && c->got.value == 0)) {
        c->got = c->expected;
        c->parts_ways = true;
    }
}

/* Says whether a process has died that held both ends of the connection. */
static bool has_dead_owner_of_both_ends(const comparison *c, int end)
{
    bool has_died = false;
    for (int i = 0; i < c->subject->count; i++) {
        const observation *seen = &c->subject->steps[i];
        has_died |= seen->outcome.status == DIED && seen->holds[end] && seen->holds[PEER(end)];
    }
    return has_died;
}

/*
 * This one is a fault, which docs/limitations.md lists. A writer is killed while another process holds its socket, so
 * the connection lives on. Nobody can then put the writer's unread bytes into the reader's kernel socket. If the
 * reader has to return to TCP before it has read them, the connection is reset. So is one whose two
 * lanes were both the killed process's, since nobody can tell what was left on them.
 */
static void reset_for_bytes_of_killed_co_owner(comparison *c)
{
    int newest = c->subject->count - 1;
    for (int end = 0; end < ENDS; end++) {
        bool is_open_on_linux = c->reference->steps[newest].sockets[end].ending != CLOSED;
        if (is_open_on_linux && c->subject->steps[newest].sockets[end].ending == CLOSED &&
            (has_dead_lane_writer(c, end) || has_dead_owner_of_both_ends(c, end))) {
            c->got = c->expected;
            c->parts_ways = true;
        }
    }
}

/* Says whether a process that had made or used the end has since died with it, or has closed it unseen. */
static bool has_dead_user(const comparison *c, int end)
{
    bool has_used[PROCESSES] = {false}, has_died = false;
    for (int i = 0; i < c->call; i++) {
        const observation *seen = &c->subject->steps[i];
        const step *s = &seen->step;
        if (seen->outcome.status == SKIPPED)
            continue;
        if (is(s, "connect") && (END_OF(s->slot) == end || END_OF(s->slot) == PEER(end)))
            has_used[END_OF(s->slot) == end ? s->process : s->other] = true;
        has_used[s->process] |= has(s, READS | WRITES) && END_OF(s->slot) == end;
        bool is_unseen_close = is(s, "close_and_open") && END_OF(s->slot) == end;
        has_died |= ((seen->outcome.status == DIED && seen->holds[end]) || is_unseen_close) && has_used[s->process];
    }
    return has_died;
}

/*
 * This is a fault too, which docs/limitations.md lists. If the processes at both ends of a lane are lost before either
 * has noticed, its unread bytes go with them. A third process that holds the socket gets neither those bytes nor the
 * reset that they would have caused.
 */
static void unread_bytes_of_two_lost_ends(comparison *c)
{
    for (int end = 0; end < ENDS && !c->got.has_wrong_bytes; end++) {
        int used = END_OF(step_of(c)->slot);
        bool is_concerned = has(step_of(c), WATCHES_ALL) || (has(step_of(c), ON_SOCKET) && (used == end || used == PEER(end)));
        if (is_concerned && has_dead_lane_writer(c, end) && has_dead_user(c, end)) {
            c->got = c->expected;
            c->parts_ways = true;
        }
    }
}

#define RULE(function) {#function, function}
const struct rule rules[MOST_RULES] = {
    RULE(extra_edge_at_path_change),
    RULE(repeated_writable_edge),
    RULE(entry_skipped_at_path_change),
    RULE(entry_of_descriptor_closed_unseen),
    RULE(blocking_socket_near_full_lane),
    RULE(epoll_order_without_arrivals),
    RULE(write_that_crosses_death),
    RULE(read_that_crosses_death),
    RULE(full_lane_after_refusal),
    RULE(fired_one_shot_after_exec),
    RULE(blocked_read_of_nothing),
    RULE(byte_counts_in_another_process),
    RULE(fin_counted_after_reset),
    RULE(reset_after_both_shutdowns),
    RULE(reset_for_bytes_of_killed_co_owner),
    RULE(unread_bytes_of_two_lost_ends),
};
