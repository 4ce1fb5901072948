/* The operations that ask what is ready: poll, select and epoll, with and without a signal mask. */
#include "worker.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/select.h>

/* A wait's argument is its time-out in milliseconds. */
enum { FOR_EVER = -1 };
#define TIMEOUTS CHOICES({"now", 0}, {"for-ever", FOR_EVER}, {"2ms", 2})

static int timeout_ms(const call *c)
{
    self->call_times_out = c->argument != FOR_EVER;
    return c->argument;
}

static struct timespec *timeout_spec(const call *c)
{
    static struct timespec time;
    time = (struct timespec){.tv_nsec = c->argument * 1000000};
    return timeout_ms(c) == FOR_EVER ? NULL : &time;
}

/* The calls that take a mask let every signal in, including those that the process otherwise blocks. */
static const sigset_t no_signals;

static void add_events(call *c, int slot, int events)
{
    if (events)
        add_detail(c, EVENT_DETAIL(slot, events));
}

static long poll_one(call *c)
{
    struct pollfd entry = {c->fd, POLLIN | POLLPRI | POLLOUT | POLLRDHUP, 0};
    int count = poll(&entry, 1, 0);
    add_events(c, c->slot, entry.revents);
    return count;
}

/* The conductor does not wait for a FIN or a reset before this one, so it reports only whether bytes can be read. */
static long glance(call *c)
{
    struct pollfd entry = {c->fd, POLLIN, 0};
    return poll(&entry, 1, 0) < 0 ? -1 : entry.revents & POLLIN;
}

static long poll_all(call *c, bool has_mask)
{
    struct pollfd entries[SLOTS];
    int count = 0;
    for (int slot = 0; slot < SLOTS; slot++)
        if (self->fds[slot] >= 0)
            entries[count++] = (struct pollfd){self->fds[slot], POLLIN | POLLRDHUP, 0};
    int ready = has_mask ? ppoll(entries, count, timeout_spec(c), &no_signals) : poll(entries, count, timeout_ms(c));
    for (int slot = 0, i = 0; slot < SLOTS && ready > 0; slot++)
        if (self->fds[slot] >= 0)
            add_events(c, slot, entries[i++].revents);
    return ready;
}

static long select_all(call *c, bool has_mask)
{
    fd_set in = {0}, out = {0}, urgent = {0};
    int limit = 0;
    for (int slot = 0; slot < SLOTS; slot++) {
        if (self->fds[slot] >= 0) {
            FD_SET(self->fds[slot], &in);
            limit = MAX(limit, self->fds[slot] + 1);
        }
    }
    urgent = in;
    /* The sockets are always writable, so only a call that does not wait asks about that. */
    if (c->argument == 0)
        out = in;
    struct timeval time = {.tv_usec = c->argument * 1000};
    int ready = has_mask ? pselect(limit, &in, &out, &urgent, timeout_spec(c), &no_signals)
                         : select(limit, &in, &out, &urgent, timeout_ms(c) == FOR_EVER ? NULL : &time);
    for (int slot = 0; slot < SLOTS && ready > 0; slot++) {
        int fd = self->fds[slot];
        if (fd >= 0)
            add_events(c, slot, FD_ISSET(fd, &in) * POLLIN | FD_ISSET(fd, &out) * POLLOUT | FD_ISSET(fd, &urgent) * POLLPRI);
    }
    return ready;
}

static int epoll_fd(void)
{
    if (self->epoll_fd < 0) {
        self->epoll_fd = epoll_create1(0);
        self->epoll_set = own_process();
    }
    return self->epoll_fd;
}

static long epoll_control(call *c, int action)
{
    struct epoll_event event = {c->argument, {.u32 = c->slot | (c->argument & EPOLLET ? ENTRY_IS_EDGE : 0)}};
    return epoll_ctl(epoll_fd(), action, c->fd, &event);
}

static long epoll_collect(call *c, bool has_mask)
{
    struct epoll_event events[MOST_DETAILS];
    int count = has_mask ? epoll_pwait(epoll_fd(), events, MOST_DETAILS, timeout_ms(c), &no_signals)
                         : epoll_wait(epoll_fd(), events, MOST_DETAILS, timeout_ms(c));
    for (int i = 0; i < count; i++)
        add_detail(c, EVENT_DETAIL(events[i].data.u32, events[i].events));
    return count;
}

static long ask_count(call *c)
{
    int count = -1;
    return ioctl(c->fd, c->argument, &count) ?: count;
}

/* Stays inside socket calls while the conductor queues signals, so that most of them arrive within a call. */
static long signal_storm(call *c)
{
    unsigned goal = self->signal_count + STORM_SIGNALS;
    self->awaits_storm = true;
    while (self->signal_count < goal) {
        glance(c);
        ioctl(c->fd, FIONREAD, &(int){0});
    }
    self->awaits_storm = false;
    return 0;
}

static long do_poll(call *c) { return poll_all(c, false); }
static long do_ppoll(call *c) { return poll_all(c, true); }
static long do_select(call *c) { return select_all(c, false); }
static long do_pselect(call *c) { return select_all(c, true); }
static long epoll_add(call *c) { return epoll_control(c, EPOLL_CTL_ADD); }
static long epoll_modify(call *c) { return epoll_control(c, EPOLL_CTL_MOD); }
static long epoll_delete(call *c) { return epoll_control(c, EPOLL_CTL_DEL); }
static long do_epoll_wait(call *c) { return epoll_collect(c, false); }
static long do_epoll_pwait(call *c) { return epoll_collect(c, true); }

#define INTERESTS CHOICES(NAMED(EPOLLIN), NAMED(EPOLLIN|EPOLLRDHUP), NAMED(EPOLLIN|EPOLLOUT), NAMED(EPOLLIN|EPOLLET), \
    NAMED(EPOLLIN|EPOLLOUT|EPOLLRDHUP|EPOLLET), NAMED(EPOLLIN|EPOLLONESHOT), NAMED(EPOLLIN|EPOLLET|EPOLLONESHOT), NAMED(0))
enum { ASK = ON_SOCKET | OBSERVES, WAIT = MAY_BLOCK | WATCHES_ALL | OBSERVES };

const operation readiness_operations[] = {
    {"poll_one", BASIC, 5, ASK, poll_one, NULL},
    {"glance", BASIC, 2, ASK, glance, NULL},
    {"ioctl", BASIC, 4, ASK, ask_count, CHOICES(NAMED(FIONREAD))},
    {"poll", POLLING, 6, WAIT, do_poll, TIMEOUTS},
    {"ppoll", POLLING, 4, WAIT, do_ppoll, TIMEOUTS},
    {"select", POLLING, 3, WAIT, do_select, TIMEOUTS},
    {"pselect", POLLING, 2, WAIT, do_pselect, TIMEOUTS},
    {"epoll_add", EPOLL, 6, ON_SOCKET, epoll_add, INTERESTS},
    {"epoll_mod", EPOLL, 4, ON_SOCKET, epoll_modify, INTERESTS},
    {"epoll_del", EPOLL, 1, ON_SOCKET, epoll_delete, NULL},
    {"epoll_wait", EPOLL, 16, WAIT | LISTS_EVENTS, do_epoll_wait, TIMEOUTS},
    {"epoll_pwait", EPOLL, 3, WAIT | LISTS_EVENTS, do_epoll_pwait, TIMEOUTS},
    {"signal_storm", SIGNALS, 1, ASK, signal_storm, NULL},
    {0},
};
