//! The rules that cases check, as a failure quotes them.

#[derive(PartialEq, Eq)]
pub(crate) struct Rule {
    constant: &'static str,
    pub text: &'static str,
}

impl Rule {
    pub fn name(&self) -> String {
        self.constant.replace('_', "-")
    }
}

// A rule that no case names is dead code, which the compiler reports.
macro_rules! rules {
    ($($name:ident $text:literal)+) => {
        $(pub(crate) const $name: Rule = Rule { constant: stringify!($name), text: $text };)+
    };
}

rules! {
    OBJ_1 "a zone cannot be freed while an endpoint, a window or memory uses it"
    OBJ_2 "a queue cannot be freed while an endpoint, a listener or an adapter uses it; its events do not count"
    OBJ_3 "a notifier cannot be freed while a queue or a waiter uses it"
    OBJ_4 "a bound window keeps a region from being freed, and posted work does not"
    OBJ_5 "an endpoint keeps a shared receive queue from being freed, and posted receives do not"
    OBJ_6 "an endpoint cannot be freed while a listener or an unanswered request has it"
    OBJ_7 "freeing a listener stops the listening, and leaves its requests and connections alone"
    OBJ_8 "a graceful close changes nothing while any object exists"
    OBJ_9 "an abrupt close succeeds, and ends every object"
    OBJ_10 "adapters can share an async queue"

    EVD_1 "a queue's capacity lies between 1 and the adapter's limit"
    EVD_2 "one queue can take any mix of events"
    EVD_3 "a wait ends at its threshold, with the oldest event and the number left"
    EVD_4 "a wait that times out removes nothing"
    EVD_5 "a queue has one waiter, who keeps other readers out"
    EVD_6 "a dequeue never blocks, and finds what the transport has completed"
    EVD_7 "making a queue unwaitable wakes its waiter, and stops only waits"
    EVD_8 "disabling a queue silences its notifier, and nothing else"
    EVD_9 "a resize keeps every event"
    EVD_10 "only a queue for software events takes them"
    EVD_11 "events from any thread are queued once each, in order"
    EVD_12 "an event wakes the queue's waiter, or with none triggers its notifier"
    EVD_13 "completions and connection events never overflow a queue; any other overflow is reported"
    EVD_14 "an async queue that overflows stays unusable, and other queues go on"
    EVD_15 "when a disconnect or a free returns, all the endpoint's work is in its queues"
    EVD_16 "a queue that has a notifier can still be waited on"
    EVD_17 "a task that finds a queue empty is woken by its next event"

    CNO_1 "only a new event on an attached, enabled queue triggers a notifier"
    CNO_2 "a notifier keeps its first trigger until that is taken"
    CNO_3 "waiting on a notifier names a queue, and removes no event"
    CNO_4 "an agent is called once, and may call the library"
    CNO_5 "freeing the last attached queue wakes a notifier's waiter"
    CNO_6 "a completion triggers a notifier with no call from the consumer"
    CNO_7 "a notifier's descriptor is readable exactly while it is triggered"

    EP_1 "only an unconnected endpoint can connect"
    EP_2 "an accept takes an unconnected endpoint, and uses up the request"
    EP_3 "a one-request listener reserves its endpoint until it is freed"
    EP_4 "a one-request listener gives its endpoint to the first request, and stops"
    EP_5 "a listener can make a bare endpoint for each request"
    EP_6 "a request that came with an endpoint is accepted on that one"
    EP_7 "a reject releases a reserved endpoint, and frees one that was made for the request"
    EP_8 "the requester's established event carries the accept's data"
    EP_9 "the accepter's established event carries no data"
    EP_10 "a failed connect leaves the endpoint disconnected and flushed"
    EP_11 "a disconnect ends a pending connect at once"
    EP_12 "a disconnect gives each side one disconnected event"
    EP_13 "only an abrupt disconnect can follow a graceful one"
    EP_14 "the peer's disconnect leaves the endpoint disconnected"
    EP_15 "a failed operation breaks the connection"
    EP_16 "disconnecting a disconnected endpoint does nothing"
    EP_17 "a reset endpoint connects again, and nothing of its last connection reaches it"
    EP_18 "freeing an endpoint disconnects it"
    EP_19 "a reject arrives as rejected by the peer, with its data"
    EP_20 "no listener, a full queue or a dropped request arrives as rejected, but not by the peer"
    EP_21 "an address with no route or no host is unreachable"
    EP_22 "a connect that gets no answer times out"
    EP_23 "the loss of the device breaks its connections"
    EP_25 "a connect needs a zone, a connection queue and some time"
    EP_26 "private data arrives whole, up to the adapter's limits"
    EP_27 "a disconnect flushes all posted work"
    EP_28 "an endpoint's shape lies within the adapter's limits"
    EP_29 "an endpoint can be modified until it connects"
    EP_30 "a qualifier has one listener, which takes many requests"
    EP_32 "closing an adapter gives back its threads and descriptors"

    DTO_1 "receives can be posted in any state; requests need a connection, or are flushed after one"
    DTO_2 "a full queue refuses a post, and reading a completion makes room"
    DTO_3 "each post completes once and in order, with its cookie, status, length and data"
    DTO_4 "suppression hides only success, and a fence waits for earlier reads"
    DTO_5 "a send waits for a receive without limit"
    DTO_6 "a bad key or range fails in the completion, not in the post"
    DTO_7 "a failed operation's status names its cause, and later work is flushed"

    SRQ_1 "endpoints draw on a shared queue, which a disconnect does not flush"
    SRQ_2 "a shared queue can be resized, keeping its receives"
    SRQ_3 "a low watermark gives one async event each time that it is set"

    MEM_1 "exactly the given range is registered, in one zone, until it is freed"
    MEM_2 "every right but local read is enforced"
    MEM_3 "a window grants its range and rights until it is revoked"
    MEM_4 "a forked child's writes change none of its parent's bytes"
    MEM_5 "transfers go on when a sandbox refuses the kernel's copy calls"
    MEM_6 "memory that cannot be written registers with read rights"

    LIMIT_1 "what an adapter advertises can be used to the last unit, and no further"

    EXT_1 "a write with immediate data uses up a receive without touching it"
    EXT_2 "an atomic changes 8 aligned bytes in one step, and returns their old value"
    EXT_3 "connecting a datagram endpoint only resolves a peer, any number of times"
    EXT_4 "a datagram holds up to one MTU, and lands 40 bytes into its receive"
    EXT_6 "adapters, endpoints and queues count their work"

    GAP_1 "a request can be handed to another listener"

    ABI_9 "posted work goes on, and lands, while either side makes no call; a write's last byte lands last"
    ABI_11 "a connect finds a listener that starts just after it"
    ABI_12 "a qualifier can be larger than a port number"
    ABI_16 "an endpoint on a shared queue reports its release, if asked to"
    ABI_17 "a send that completed is delivered before the flush, whoever disconnects and when"
    ABI_18 "freed memory is never touched, even by work that is still posted"
    ABI_19 "a connection is established on the accepting side before any later one can end"
    ABI_20 "a datagram peer serves any endpoint of its zone, and a posted datagram leaves"

    FAIL_1 "a killed peer gives one connection event within 2 s (at a fabric address, the dead-peer time), and every post completes once"
    FAIL_2 "a silent peer gives one connection event within the dead-peer time, and every post completes once"
    FAIL_3 "no listener, a reject and no answer are three events, each within the connect timeout"
    FAIL_4 "a disconnect delivers finished work, flushes the rest in order, then gives each side one event"
    FAIL_5 "a full queue refuses the post and returns the buffer"
    FAIL_6 "running out of a resource is an error that names the limit, and connections go on"
    FAIL_7 "what is too large is refused at the call, with the limit"
    FAIL_8 "nonsense from one peer disturbs no other connection"
    FAIL_9 "a dead link or device gives an async error, wakes waiters, and lets the adapter close"
    FAIL_10 "objects can be dropped in any order, from any thread"
    FAIL_11 "once a free, an unbind or a disconnect has succeeded, no peer reads or changes a byte, even one that was stopped"
    FAIL_12 "a stopped peer holds up no other connection, and its own for no longer than the dead-peer time"
    FAIL_13 "a panic of the program's logger, waker or callback disturbs nothing else"

    TASK_1 "an empty write with immediate data needs no key"
    TASK_2 "a refused request that nobody awaits breaks the connection, and no later message arrives"
    TASK_3 "a byte stream behaves as a TCP stream does, whatever the settings of its ends"
    TASK_4 "a connection carries messages of any size up to its limit, in order and with back-pressure"
    TASK_5 "closing a connection delivers what was sent, and waits for its reader only past the peer's window"
    TASK_6 "a connection ends cleanly only if its peer closed or dropped it"
    TASK_7 "the peer of a connection by name reaches only memory that was exposed through that connection"
    TASK_8 "peers that have left hold no place in a listener's backlog, unless they have left data"

    BULK_1 "a batch moves exactly its spans, and its notification arrives once, after them"
    BULK_2 "a batch that is long, cancelled, late or stale neither holds up nor fails another"
    BULK_3 "once a batch's outcome is known, or its loan has been taken back, no byte changes"
    BULK_4 "batches outlast the loss of a path, and the path is used again"
    BULK_5 "a mapped file that has lost pages fails its batches and copies with that cause, and kills nobody"

    IDLE_1 "100 idle connections cost a waiting process under 20 ms of processor time in 10 s"
}
