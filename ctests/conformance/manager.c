/* The rsock_cm_ and rsock_lookup calls, with queue pairs from libibverbs. */
#include "harness.h"

#include <infiniband/verbs.h>
#include <stdatomic.h>

#define NONE(call, error) FAILS((call) ? 0 : -1, error)

static struct rsock_cm_info info_of(rsock_cm *handle)
{
    struct rsock_cm_info info;
    OK(rsock_cm_query(handle, &info));
    return info;
}

static struct ibv_qp *new_queue_pair(rsock_cm *handle)
{
    struct ibv_context *verbs = info_of(handle).verbs;
    struct ibv_cq *queue = ibv_create_cq(verbs, 8, NULL, NULL, 0);
    struct ibv_qp *made = ibv_create_qp(ibv_alloc_pd(verbs), &(struct ibv_qp_init_attr){NULL, queue, queue, NULL, {4, 4, 1, 1, 0}, IBV_QPT_RC, 1});
    CHECK(made);
    return made;
}

static void step(rsock_cm *handle, struct ibv_qp *queue_pair, int first, int last)
{
    struct ibv_qp_attr attributes;
    for (int mask, state = first; state <= last; state++)
        CHECK(!rsock_cm_qp_attr(handle, state, &attributes, &mask) && !ibv_modify_qp(queue_pair, &attributes, mask));
}

/* An empty message must complete at both ends. */
static void expect_message(struct ibv_qp *from, struct ibv_qp *to)
{
    struct ibv_wc completion;
    OK(ibv_post_recv(to, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){NULL}));
    OK(ibv_post_send(from, &(struct ibv_send_wr){.opcode = IBV_WR_SEND}, &(struct ibv_send_wr *){NULL}));
    for (int side = 0; side < 2; side++) {
        while (!ibv_poll_cq((side ? from : to)->send_cq, 1, &completion))
            sleep_ms(1);
        OK(completion.status);
    }
}

typedef struct {
    rsock_cm *handle;
    struct ibv_qp *queue_pair;
    const char *words;
    int error;
    pthread_t thread;
} caller;

static void *connect_now(void *argument)
{
    caller *c = argument;
    struct rsock_cm_params asked = {c->words, strlen(c->words), 1, 1, 7, 7, 0};
    c->error = rsock_cm_connect(c->handle, c->queue_pair->qp_num, &asked, PATIENCE_MS) ? errno : 0;
    return NULL;
}

static caller *call(rsock_cm *listener, const char *words)
{
    struct rsock_cm_info info = info_of(listener);
    caller *c = calloc(1, sizeof *c);
    CHECK((c->handle = rsock_cm_resolve(NULL, (void *)&info.local, sizeof info.local, PATIENCE_MS, 0)));
    c->queue_pair = new_queue_pair(c->handle), c->words = words;
    step(c->handle, c->queue_pair, IBV_QPS_INIT, IBV_QPS_INIT);
    OK(pthread_create(&c->thread, NULL, connect_now, c));
    return c;
}

static int outcome(caller *c)
{
    return join(c->thread), c->error;
}

static rsock_cm *listen_with(int max_unanswered, int timeout)
{
    rsock_cm *listener = rsock_cm_listen(&host.any, size_of(&host), max_unanswered, timeout, 0);
    CHECK(listener);
    return listener;
}

static rsock_cm *next(rsock_cm *listener)
{
    rsock_cm *request = rsock_cm_next(listener, PATIENCE_MS);
    CHECK(request);
    return request;
}

static void establish(caller *c)
{
    OK(outcome(c));
    step(c->handle, c->queue_pair, IBV_QPS_INIT, IBV_QPS_RTS);
    OK(rsock_cm_establish(c->handle));
}

/* Each event is one more decimal digit in its context. */
static void note(rsock_cm *handle, const struct rsock_cm_event *event, void *context)
{
    info_of(handle);
    *(atomic_int *)context = *(atomic_int *)context * 10 + event->kind;
}

static void note_and_close(rsock_cm *handle, const struct rsock_cm_event *event, void *context)
{
    if (event->kind == RSOCK_CM_DISCONNECTED)
        OK(rsock_cm_close(handle));
    *(atomic_int *)context -= event->kind;
}

static void await_value(atomic_int *value, int wanted)
{
    for (double end = now_ms() + PATIENCE_MS; *value != wanted && now_ms() < end;)
        sleep_ms(2);
    EQUAL(*value, wanted);
}

CASE(two_requests_have_their_own_callbacks, RDMA_ONLY)
{
    static atomic_int first, second;
    struct rsock_cm_event event;
    rsock_cm *listener = listen_with(0, 0);
    EQUAL(poll(&(struct pollfd){rsock_cm_fd(listener), POLLIN, 0}, 1, 0), 0);
    caller *a = call(listener, "first");
    EQUAL(poll(&(struct pollfd){rsock_cm_fd(listener), POLLIN, 0}, 1, PATIENCE_MS), 1);
    rsock_cm *split = next(listener);
    caller *b = call(listener, "second");
    rsock_cm *whole = next(listener);
    struct rsock_cm_info info = info_of(split);
    CHECK(!strcmp((char *)info.private_data, "first") && info.private_data_len == 56 && info.path_len == 72);
    CHECK(info.qp_num == a->queue_pair->qp_num && info.responder_resources == 1 && !strcmp(info.device, "rxe0"));
    CHECK(!rsock_cm_on_event(split, note, &first) && !rsock_cm_on_event(whole, note_and_close, &second));
    FAILS(rsock_cm_on_event(split, note, &first), EINVAL);

    struct ibv_qp *ours[] = {new_queue_pair(split), new_queue_pair(whole)};
    OK(rsock_cm_format(split, &(struct rsock_cm_params){"yes", 3, 1, 1, 7, 7, 0}));
    step(split, ours[0], IBV_QPS_INIT, IBV_QPS_RTS);
    CHECK(!rsock_cm_send(split, ours[0]->qp_num) && !rsock_cm_accept(whole, ours[1], NULL) && !rsock_cm_close(listener));
    establish(a), establish(b);
    OK(strcmp((char *)info_of(a->handle).private_data, "yes"));
    await_value(&first, RSOCK_CM_ESTABLISHED), await_value(&second, -RSOCK_CM_ESTABLISHED);
    expect_message(a->queue_pair, ours[0]), expect_message(ours[1], b->queue_pair);

    OK(rsock_cm_disconnect(b->handle));
    await_value(&second, -RSOCK_CM_ESTABLISHED - RSOCK_CM_DISCONNECTED);
    CHECK(!rsock_cm_wait(b->handle, &event, PATIENCE_MS) && event.kind == RSOCK_CM_ESTABLISHED);
    CHECK(!rsock_cm_wait(b->handle, &event, PATIENCE_MS) && event.kind == RSOCK_CM_DISCONNECTED);
    CHECK(first == RSOCK_CM_ESTABLISHED && !rsock_cm_close(a->handle));
    await_value(&first, RSOCK_CM_ESTABLISHED * 10 + RSOCK_CM_DISCONNECTED);
}

CASE(a_wrong_order_or_a_bad_reply_changes_nothing, RDMA_ONLY | NO_DATA)
{
    static char long_data[197];
    struct ibv_qp_attr attributes;
    rsock_cm *listener = listen_with(0, 0);
    NONE(rsock_cm_next(listener, 0), ETIMEDOUT);
    caller *c = call(listener, "");
    rsock_cm *request = next(listener);
    FAILS(rsock_cm_send(request, 7), EINVAL);
    FAILS(rsock_cm_qp_attr(request, IBV_QPS_RTR, &attributes, &(int){0}), EINVAL);
    FAILS(rsock_cm_establish(request), EINVAL);
    FAILS(rsock_cm_format(listener, NULL), EINVAL);
    FAILS(rsock_cm_format(NULL, NULL), EINVAL);
    NONE(rsock_cm_next(request, 0), EINVAL);
    FAILS(rsock_cm_format(request, &(struct rsock_cm_params){long_data, 197, 0, 0, 7, 7, 0}), EINVAL);
    FAILS(rsock_cm_format(request, &(struct rsock_cm_params){NULL, 0, 255, 0, 7, 7, 0}), EINVAL);
    FAILS(rsock_cm_format(request, &(struct rsock_cm_params){NULL, 0, 0, 0, 7, 8, 0}), EINVAL);
    FAILS(rsock_cm_reject(request, long_data, 149), EINVAL);
    OK(rsock_cm_format(request, &(struct rsock_cm_params){long_data, 196, 0, 0, 7, 7, 0}));
    FAILS(rsock_cm_format(request, NULL), EINVAL);
    OK(rsock_cm_reject(request, "not today", 9));
    FAILS(rsock_cm_send(request, 7), EINVAL);
    EQUAL(outcome(c), ECONNREFUSED);
    OK(strcmp((char *)info_of(c->handle).private_data, "not today"));
    FAILS(rsock_cm_establish(c->handle), EINVAL);
}

CASE(the_connector_can_reject_the_reply, RDMA_ONLY | NO_DATA)
{
    struct rsock_cm_event event;
    rsock_cm *listener = listen_with(0, 0);
    caller *c = call(listener, "");
    rsock_cm *request = next(listener);
    CHECK(!rsock_cm_accept(request, new_queue_pair(request), NULL) && !outcome(c) && !rsock_cm_reject(c->handle, "no", 2));
    CHECK(!rsock_cm_wait(request, &event, PATIENCE_MS) && event.kind == RSOCK_CM_REJECTED && !strcmp((char *)event.private_data, "no"));
}

CASE(unanswered_requests_are_bounded_and_time_out, RDMA_ONLY | NO_DATA)
{
    static atomic_int events;
    rsock_cm *listener = listen_with(1, 3000);
    caller *closed = call(listener, "");
    CHECK(!rsock_cm_close(next(listener)) && outcome(closed) == ECONNREFUSED);
    caller *kept = call(listener, "");
    rsock_cm *request = next(listener);
    OK(rsock_cm_on_event(request, note, &events));
    CHECK(outcome(call(listener, "one too many")) == ECONNREFUSED && !events);
    NONE(rsock_cm_next(listener, 0), ETIMEDOUT);
    EQUAL(outcome(kept), ECONNREFUSED);
    await_value(&events, RSOCK_CM_FAILED);
    FAILS(rsock_cm_format(request, NULL), ETIMEDOUT);
    EQUAL(outcome(call(listener, "never taken")), ECONNREFUSED);
    NONE(rsock_cm_next(listener, 0), ETIMEDOUT);
}

static void count_addresses(int error, const struct sockaddr_storage *addresses, size_t count, void *context)
{
    *(atomic_int *)context = error || !addresses ? -1 : (int)count;
}

CASE(one_lookup_at_a_time_on_a_connection, RDMA_ONLY | NO_DATA)
{
    static atomic_int found;
    address peer;
    rsock_cm *listener = listen_with(0, 0);
    call(listener, "");
    rsock_cm *request = next(listener);
    struct sockaddr_storage addresses[2];
    EQUAL(rsock_lookup_peer(request, addresses, 2, 0), 1);
    memcpy(&peer, addresses, sizeof peer);
    CHECK(same_address(peer, host));
    int refused = 0;
    for (int i = 0; i < 10; i++, found = 0) {
        rsock_pending *pending = rsock_lookup_peer_async(request, 0, count_addresses, &found);
        refused += rsock_lookup_peer(request, NULL, 0, 0) < 0 && errno == EAGAIN;
        await_value(&found, 1);
        EQUAL(rsock_lookup_cancel(pending), 0);
    }
    CHECK(refused > 0);
    FAILS(rsock_lookup_peer(listener, NULL, 0, 0), EINVAL);
}
