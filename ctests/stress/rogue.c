/* A native RDMA peer that breaks the rules. Its connection is reset, and the others go on. */
#include "harness.h"

#include <endian.h>
#include <rdma/rdma_cma.h>

typedef struct __attribute__((packed)) {
    uint8_t version, flags;
    uint16_t credits;
    uint8_t unused[4];
    struct __attribute__((packed)) {
        uint64_t address;
        uint32_t key, len;
    } table, first;
} hello;

typedef struct {
    struct rdma_cm_id *id;
    struct ibv_mr *memory;
    hello theirs;
} rogue;

static const hello honest = {1, 0, 0x0001 /* 256 */, {0}, {0, 0, 0x02000000 /* 2 */}, {0, 0, 0}};

static enum rdma_cm_event_type next_event(rogue *r)
{
    struct rdma_cm_event *event;
    OK(rdma_get_cm_event(r->id->channel, &event));
    enum rdma_cm_event_type type = event->event;
    if (type == RDMA_CM_EVENT_ESTABLISHED)
        memcpy(&r->theirs, event->param.conn.private_data, sizeof r->theirs);
    OK(rdma_ack_cm_event(event));
    return type;
}

/* Sends a request. Without a queue pair of its own, librdmacm leaves the handshake unfinished. */
static rogue request(int listener, const void *data, int len, bool has_queue_pair)
{
    static struct rdma_event_channel *shared;
    rogue r = {0};
    address target = local_name(listener);
    struct ibv_qp_init_attr wanted = {.cap = {64, 64, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    shared = shared && !has_queue_pair ? shared : rdma_create_event_channel();
    OK(rdma_create_id(has_queue_pair ? shared : rdma_create_event_channel(), &r.id, NULL, on_sdp ? RDMA_PS_IB : RDMA_PS_TCP));
    CHECK(!rdma_resolve_addr(r.id, NULL, &target.any, PATIENCE_MS) && next_event(&r) == RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(!rdma_resolve_route(r.id, PATIENCE_MS) && next_event(&r) == RDMA_CM_EVENT_ROUTE_RESOLVED);
    if (has_queue_pair) {
        OK(rdma_create_qp(r.id, NULL, &wanted));
        CHECK((r.memory = ibv_reg_mr(r.id->pd, calloc(1, 65536), 65536, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)));
    }
    OK(rdma_connect(r.id, &(struct rdma_conn_param){data, len, 1, 1, 1, 7, 7, 0, 0x1234}));
    return r;
}

/* Returns the device's verdict. */
static enum ibv_wc_status post(rogue *r, enum ibv_wr_opcode opcode, uint32_t word, uint64_t at, uint32_t key, uint32_t len)
{
    struct ibv_sge source = {(uintptr_t)r->memory->addr, len, r->memory->lkey};
    struct ibv_send_wr *bad, work = {.sg_list = &source, .num_sge = !!len, .opcode = opcode, .imm_data = word, .wr.rdma = {at, key}};
    struct ibv_wc completion;
    OK(ibv_post_send(r->id->qp, &work, &bad));
    while (!ibv_poll_cq(r->id->send_cq, 1, &completion))
        sched_yield();
    return completion.status;
}

static void message(rogue *r, uint32_t word, uint64_t at, uint32_t key, uint32_t len)
{
    post(r, IBV_WR_RDMA_WRITE_WITH_IMM, htobe32(word), at, key, len);
}

static void misbehave(rogue *r, int how)
{
    uint64_t buffer = be64toh(r->theirs.first.address), table = be64toh(r->theirs.table.address);
    uint32_t key = be32toh(r->theirs.first.key), table_key = be32toh(r->theirs.table.key), size = be32toh(r->theirs.first.len);
    uint64_t *entry = r->memory->addr;
    switch (how) {
    case 0: return message(r, size + 1, 0, 0, 0);
    case 1: return message(r, 0x1FFFFFFF, 0, 0, 0);
    case 2: return message(r, 1U << 29, 0, 0, 0);
    case 3: /* an advertisement that wraps the address space */
        entry[0] = ~0ULL, entry[1] = 4096ULL << 32;
        return message(r, 4U << 29, table, table_key, 16);
    case 4: /* more advertisements than the table holds */
        entry[0] = 4096, entry[1] = 4096ULL << 32;
        for (int i = 0; i < 9; i++, sleep_ms(50))
            message(r, 4U << 29, table + i % 8 * 16, table_key, 16);
        return;
    case 5: post(r, IBV_WR_SEND, 0, 0, 0, 0); return;
    case 6: CHECK(post(r, IBV_WR_RDMA_WRITE, 0, buffer + size - 1, key, 8192) != IBV_WC_SUCCESS); break;
    case 7: CHECK(post(r, IBV_WR_RDMA_WRITE, 0, buffer - 1, key, 2) != IBV_WC_SUCCESS); break;
    }
    rdma_disconnect(r->id);
}

static void still_serves(int listener, pair bystander)
{
    say(bystander.client, "on");
    hear(bystander.server, "on");
    int client = dial(listener), server = accept(listener, NULL, NULL);
    say(client, "new");
    hear(server, "new");
}

CASE(bad_messages_reset_one_connection, RDMA_ONLY | RSOCKET_ONLY)
{
    int listener = new_listener();
    pair bystander = new_pair();
    events_now(listener);
    for (int how = 0; how <= 7; how++) {
        rogue r = request(listener, &honest, sizeof honest, true);
        EQUAL(next_event(&r), RDMA_CM_EVENT_ESTABLISHED);
        int victim = accept(listener, NULL, NULL);
        misbehave(&r, how);
        FAILS(read(victim, &(char){0}, 1), ECONNRESET);
        still_serves(listener, bystander);
    }
}

CASE(one_connections_key_does_not_work_from_another, RDMA_ONLY | RSOCKET_ONLY)
{
    int listener = new_listener();
    events_now(listener);
    rogue first = request(listener, &honest, sizeof honest, true), second = request(listener, &honest, sizeof honest, true);
    CHECK(next_event(&first) == RDMA_CM_EVENT_ESTABLISHED && next_event(&second) == RDMA_CM_EVENT_ESTABLISHED);
    uint64_t buffer = be64toh(first.theirs.first.address);
    CHECK(post(&second, IBV_WR_RDMA_WRITE, 0, buffer, be32toh(first.theirs.first.key), 8) != IBV_WC_SUCCESS);
    EQUAL(post(&first, IBV_WR_RDMA_WRITE, 0, buffer, be32toh(first.theirs.first.key), 8), IBV_WC_SUCCESS);
}

CASE(bad_private_data_is_rejected, RDMA_ONLY | RSOCKET_ONLY)
{
    int listener = new_listener();
    pair bystander = new_pair();
    hello bad[] = {honest, honest, honest, honest};
    bad[0].version = 2, bad[1].table.len = 0, bad[2].table.address = ~0ULL;
    bad[3].first.address = ~0ULL, bad[3].first.len = ~0U;
    for (int i = 0; i < 5; i++) {
        rogue r = request(listener, bad + i % 4, i < 4 ? sizeof honest : 0, false);
        EQUAL(next_event(&r), RDMA_CM_EVENT_REJECTED);
    }
    still_serves(listener, bystander);
}

CASE(half_open_requests_cost_only_their_places, RDMA_ONLY | RSOCKET_ONLY)
{
    enum { FLOOD = 100, BACKLOG = 4 };
    rogue rogues[FLOOD];
    int listener = listener_at(host, BACKLOG), other = new_listener();
    pair bystander = new_pair();
    events_now(listener);
    long pinned = number_in("/proc/self/status", "VmPin: %ld");
    for (int i = 0; i < FLOOD; i++)
        rogues[i] = request(listener, &honest, sizeof honest, false);
    sleep_ms(500);
    CHECK(number_in("/proc/self/status", "VmPin: %ld") - pinned < (BACKLOG + 2) * 200);
    EQUAL(events_now(listener), 0);
    still_serves(other, bystander);
    for (int i = 0; i < FLOOD; i++)
        OK(rdma_destroy_id(rogues[i].id));
    still_serves(listener, bystander);
}

/* A Hello for IPv4, with 16 credits and buffers of 2 KiB. */
static const unsigned char sdp_hello[32] = {[3] = 16, [7] = 92, [16] = 0x22, 0x40, [19] = 1, [22] = 8, [26] = 8};

CASE(a_bad_sdp_hello_is_rejected, SDP_ONLY)
{
    int listener = new_listener(), changes[][2] = {{16, 0x12}, {16, 0x32}, {17, 0x60}, {19, 0}, {0, 1}, {3, 0}, {26, 0}};
    for (size_t i = 0; i < sizeof changes / sizeof *changes; i++) {
        unsigned char bad[32];
        memcpy(bad, sdp_hello, sizeof bad);
        bad[changes[i][0]] = changes[i][1];
        rogue r = request(listener, bad, sizeof bad, true);
        EQUAL(next_event(&r), RDMA_CM_EVENT_REJECTED);
    }
    say(dial(listener), "honest");
    hear(accept(listener, NULL, NULL), "honest");
}

CASE(bad_sdp_messages_reset_one_connection, SDP_ONLY)
{
    pair bystander = new_pair();
    int listener = new_listener();
    /* Id, length field, number, acknowledgement, and bytes sent. The last is an advert for a key that does not exist. */
    uint32_t cases[][5] = {{0xFF, 99, 1, 0, 20}, {0xFF, 20, 2, 0, 20}, {0xFF, 20, 1, 5, 20}, {0xFF, 8, 1, 0, 8}, {0xFF, 4000, 1, 0, 4000}, {0xFE, 33, 1, 0, 33}};
    events_now(listener);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        rogue r = request(listener, sdp_hello, sizeof sdp_hello, true);
        EQUAL(next_event(&r), RDMA_CM_EVENT_ESTABLISHED);
        int victim = accept(listener, NULL, NULL);
        uint32_t *words = r.memory->addr, wanted[] = {cases[i][0] << 24 | 16, cases[i][1], cases[i][2], cases[i][3], 5000, 0xBAD};
        for (int word = 0; word < 6; word++)
            words[word] = htobe32(wanted[word]);
        post(&r, IBV_WR_SEND, 0, 0, 0, cases[i][4]);
        ssize_t got = read(victim, words, 100);
        FAILS(got == 1 && cases[i][0] == 0xFE ? read(victim, words, 100) : got, ECONNRESET);
        say(bystander.client, "fine");
        hear(bystander.server, "fine");
    }
}

static void *answer_in_version_3(void *id)
{
    struct rdma_cm_id *caller;
    unsigned char ack[196] = {1, [3] = 16, [7] = 196, [16] = 0x32, [19] = 1, [22] = 8};
    OK(rdma_get_request(id, &caller));
    OK(rdma_create_qp(caller, NULL, &(struct ibv_qp_init_attr){.cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC}));
    CHECK(rdma_accept(caller, &(struct rdma_conn_param){.private_data = ack, .private_data_len = sizeof ack}));
    return NULL;
}

CASE(a_hello_ack_of_another_version_is_never_confirmed, SDP_ONLY | NO_DATA)
{
    struct rdma_cm_id *id;
    pthread_t server;
    address at = with_port(host, 7778);
    CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_IB) && !rdma_bind_addr(id, &at.any) && !rdma_listen(id, 1));
    OK(pthread_create(&server, NULL, answer_in_version_3, id));
    FAILS(connect_to(new_socket(), at), EPROTO);
    join(server);
}
