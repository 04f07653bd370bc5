package conformance

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	walkSteps         = 60
	walkSubscriptions = 5
)

var (
	walkTopics   = []string{"a", "b", "a/b", "a/b/c"}
	walkPatterns = []string{"a", "+", "a/#", "+/b", "#"}
	walkQueues   = []string{"q1", "q2", "q3"}
)

// A walk takes random steps on a transport and on the model side by side.
type walk struct {
	*scene
	random    *rand.Rand
	workers   []*peer
	queues    []*modelQueue
	vanishing []*modelQueue // left to the broker, which may be deleting them and so fail to confirm
	subs      []*walkSub
	arrivals  *feed[walkArrival]
	published int
	made      int // subscriptions so far
}

// A walkSub is a live subscription, which leaves its messages Pending.
type walkSub struct {
	*modelConsumer
	tap        *tap
	label      string
	worker     int
	temporary  bool
	deliveries []*delivery // in step with held
}

type walkArrival struct {
	sub *walkSub
	*delivery
}

func newWalk(s *scene, seed int) *walk {
	s.promise, s.steps = atLeastOnce, []string{fmt.Sprintf("The steps of seed %d:", seed)}
	return &walk{
		scene:    s,
		random:   rand.New(rand.NewPCG(uint64(seed), 0)),
		workers:  []*peer{s.connect(), s.connect()},
		arrivals: newFeed[walkArrival](),
	}
}

func (w *walk) run() {
	steps := []func(){
		w.publish, w.publish, w.publish, w.publish, w.publish,
		w.settle, w.settle, w.settle, w.settle, w.settle, w.settle, w.settle,
		w.subscribe, w.subscribe, w.subscribe, w.subscribe,
		w.close, w.abandon, w.cut,
	}
	w.subscribe()
	for range walkSteps {
		pick(w, steps)()
		// Otherwise the next step races with what is on its way.
		if w.random.IntN(4) > 0 {
			w.receiveDue()
		}
	}
	// The second round would meet whatever the first had failed to remove.
	w.drain()
	w.drain()
	w.checkDeadLetters()
}

func pick[T any](w *walk, from []T) T { return from[w.random.IntN(len(from))] }

func (w *walk) note(format string, args ...any) {
	w.steps = append(w.steps, fmt.Sprintf(format, args...))
}

func (w *walk) violated(v *violation) {
	w.promise = v.promise
	w.fatalf("%s", v.what)
}

func (w *walk) queueNamed(name string) *modelQueue {
	if i := slices.IndexFunc(w.queues, func(q *modelQueue) bool { return q.name == name }); i >= 0 {
		return w.queues[i]
	}
	return nil
}

func (w *walk) publish() {
	batch := make([]message, 1+w.random.IntN(3))
	for i := range batch {
		if batch[i].Topic = w.topic(pick(w, walkTopics)); w.random.IntN(3) == 0 {
			batch[i] = message{Queue: w.name(pick(w, walkQueues))}
		}
	}
	w.send(pick(w, w.workers), batch)
}

// send numbers the messages, publishes them and checks each one's outcome.
func (w *walk) send(p *peer, batch []message) {
	for i := range batch {
		batch[i].Body = strconv.AppendInt(nil, int64(w.published+1+i), 10)
	}
	outcomes := make([]error, len(batch))
	// With no resend, only a consumer's fault can excuse a duplicate.
	err := p.publisher(pubConfig{MaxAttempts: 1}).try(batch...)
	if many, ok := errors.AsType[*messaging.BatchError](err); ok {
		copy(outcomes, many.Errs)
	} else {
		outcomes = slices.Repeat([]error{err}, len(batch))
	}
	for i, m := range batch {
		w.published++
		w.note("publish message %d to %s: %v", w.published, m.Topic+m.Queue, outcomes[i])
		var want error
		switch {
		case m.Queue != "" && w.queueNamed(m.Queue) == nil:
			want = messaging.ErrNoRoute
		case outcomes[i] != nil && slices.ContainsFunc(w.vanishing, func(q *modelQueue) bool { return q.hears(m.Topic) }):
			want = messaging.ErrUnconfirmed
		}
		if !errors.Is(outcomes[i], want) {
			w.violated(&violation{isolated, fmt.Sprintf("Publish of message %d gave %v; want %v", w.published, outcomes[i], want)})
		}
		for _, q := range w.queues {
			if q.name == m.Queue || q.hears(m.Topic) {
				q.publish(w.published, want == nil)
			}
		}
	}
}

func (w *walk) subscribe() {
	if len(w.subs) == walkSubscriptions {
		return
	}
	cfg := subConfig{Topic: w.topic(pick(w, walkPatterns)), Prefetch: 1 + w.random.IntN(4)}
	switch w.random.IntN(5) {
	case 0: // a temporary queue
	case 1:
		cfg.Group = "g"
	case 2:
		cfg.Queue, cfg.Topic = w.queue(pick(w, walkQueues)), ""
	default:
		cfg.Queue = w.queue(pick(w, walkQueues))
	}
	w.subscribeOn(w.random.IntN(len(w.workers)), cfg)
}

func (w *walk) subscribeOn(worker int, cfg subConfig) {
	cfg.Retry = soon
	cfg.Retry.MaxAttempts = modelAttempts
	w.made++
	sub := &walkSub{label: "s" + strconv.Itoa(w.made), worker: worker, temporary: cfg.Queue == "" && cfg.Group == ""}
	sub.tap = w.workers[worker].handle(cfg, func(_ context.Context, d *delivery) (status, error) {
		w.arrivals.add(walkArrival{sub, d})
		return messaging.Pending, nil
	})
	w.note("subscribe %s on connection %d: queue %s, topic %q, prefetch %d", sub.label, worker, sub.tap.Queue(), cfg.Topic, cfg.Prefetch)
	q := w.queueNamed(sub.tap.Queue())
	if q == nil {
		q = newModelQueue(sub.tap.Queue())
		w.queues = append(w.queues, q)
	}
	if cfg.Topic != "" {
		q.patterns = append(q.patterns, cfg.Topic)
	}
	sub.modelConsumer = &modelConsumer{queue: q, prefetch: cfg.Prefetch}
	w.subs = append(w.subs, sub)
}

func (w *walk) receive(a walkArrival) {
	number, _ := strconv.Atoi(string(a.Body)) // no message has the number 0
	d := modelDelivery{number, a.Attempt}
	w.note("  %s gets %v", a.sub.label, d)
	if v := a.sub.deliver(d, a.Redelivered); v != nil {
		w.violated(&violation{v.promise, fmt.Sprintf("%v, %s", d, v.what)})
	}
	a.sub.deliveries = append(a.sub.deliveries, a.delivery)
}

// receiveDue receives until the model owes no subscription anything.
func (w *walk) receiveDue() {
	for _, q := range w.queues {
		var consumers []*modelConsumer
		for _, sub := range w.subs {
			if sub.queue == q {
				consumers = append(consumers, sub.modelConsumer)
			}
		}
		for number, ok := q.due(consumers); ok; number, ok = q.due(consumers) {
			w.receive(take(w.scene, w.arrivals, fmt.Sprintf("message %d on queue %s", number, q.name)))
		}
	}
}

func (w *walk) settle() {
	holders := slices.DeleteFunc(slices.Clone(w.subs), func(sub *walkSub) bool { return len(sub.held) == 0 })
	if len(holders) > 0 {
		sub := pick(w, holders)
		outcome := pick(w, []status{messaging.Ack, messaging.Ack, messaging.Requeue, messaging.Requeue, messaging.Drop})
		w.settleAt(sub, w.random.IntN(len(sub.held)), outcome)
	}
}

func (w *walk) settleAt(sub *walkSub, i int, outcome status) {
	w.note("%s settles %v, as %v", sub.label, sub.held[i], outcome)
	d := sub.deliveries[i]
	sub.deliveries = slices.Delete(sub.deliveries, i, i+1)
	sub.settle(i, outcome)
	if err := d.Settle(outcome, nil); err != nil {
		w.violated(&violation{settling, fmt.Sprintf("Settle failed: %v", err)})
	}
}

func (w *walk) ackAll(sub *walkSub) {
	for len(sub.held) > 0 {
		w.settleAt(sub, 0, messaging.Ack)
	}
}

// mayHandBack keeps the walk from making a message look like poison, which a
// broker may then deliver alone.
func mayHandBack(subs ...*walkSub) bool {
	return !slices.ContainsFunc(subs, func(sub *walkSub) bool { return sub.queue.handBacks >= driver.SuspectAfter-2 })
}

func (w *walk) close() {
	if len(w.subs) == 0 {
		return
	}
	if sub := pick(w, w.subs); mayHandBack(sub) {
		w.closeSub(sub)
	}
}

// closeSub closes sub in good order, acknowledging what it holds.
func (w *walk) closeSub(sub *walkSub) {
	w.note("close %s", sub.label)
	// Others may get what it hands back at any moment from here on.
	sub.queue.unorderedTo = w.published
	closing := sub.tap.startClose()
	w.eventually("the subscription has closed", true, func() any {
		for a, ok := w.arrivals.poll(); ok; a, ok = w.arrivals.poll() {
			w.receive(a)
		}
		w.ackAll(sub)
		return sub.tap.ended()
	})
	closing.succeeds()
	sub.flush()
	sub.leave(w.published)
	w.forget(sub)
}

func (w *walk) forget(sub *walkSub) {
	w.subs = slices.DeleteFunc(w.subs, func(other *walkSub) bool { return other == sub })
	if sub.temporary {
		w.queues = slices.DeleteFunc(w.queues, func(q *modelQueue) bool { return q == sub.queue })
	}
}

// desert is forget for a subscription that had no time to delete its queue.
func (w *walk) desert(sub *walkSub) {
	w.forget(sub)
	if sub.temporary {
		w.vanishing = append(w.vanishing, sub.queue)
	}
}

// abandon closes a subscription with no time to finish what it holds.
func (w *walk) abandon() {
	if len(w.subs) == 0 {
		return
	}
	sub := pick(w, w.subs)
	if !mayHandBack(sub) {
		return
	}
	w.note("close %s past its deadline", sub.label)
	expired := w.gate()
	expired.open()
	_ = sub.tap.Close(expired.ctx) // it fails if it held something
	w.lose(sub)
	w.desert(sub)
}

// cut takes a connection's link away, for a moment or for good.
func (w *walk) cut() {
	worker, crash := w.random.IntN(len(w.workers)), w.random.IntN(3) == 0
	p := w.workers[worker]
	lost := slices.DeleteFunc(slices.Clone(w.subs), func(sub *walkSub) bool { return sub.worker != worker })
	if !mayHandBack(lost...) {
		return
	}
	w.note("cut connection %d (for good: %v)", worker, crash)
	p.goDown()
	w.lose(lost...)
	if !crash {
		p.comeBack()
		return
	}
	p.crash()
	for _, sub := range lost {
		w.desert(sub)
	}
	w.workers[worker] = w.connect()
}

// lose tells the model of subscriptions that have lost what they held.
func (w *walk) lose(lost ...*walkSub) {
	for _, sub := range lost {
		w.eventually("the messages in flight on "+sub.label, 0, func() any { return sub.tap.Stats().InFlight })
	}
	// What they were given comes first: others may have been given it since.
	var later []walkArrival
	for a, ok := w.arrivals.poll(); ok; a, ok = w.arrivals.poll() {
		if slices.Contains(lost, a.sub) {
			w.receive(a)
		} else {
			later = append(later, a)
		}
	}
	for _, sub := range lost {
		for _, d := range sub.deliveries {
			if err := d.Settle(messaging.Ack, nil); !errors.Is(err, messaging.ErrClosed) {
				w.violated(&violation{settling, fmt.Sprintf("a stale Settle gave %v; want ErrClosed", err)})
			}
		}
		sub.deliveries = nil
		sub.lose(w.published)
	}
	for _, a := range later {
		w.receive(a)
	}
}

// drain sends a last message behind all others on each queue, acknowledges
// everything and closes every subscription.
func (w *walk) drain() {
	w.note("drain")
	for _, q := range w.queues {
		if !slices.ContainsFunc(w.subs, func(sub *walkSub) bool { return sub.queue == q }) {
			w.subscribeOn(0, subConfig{Queue: q.name, Prefetch: 32})
		}
		w.send(w.workers[0], []message{{Queue: q.name}})
	}
	for slices.ContainsFunc(w.queues, func(q *modelQueue) bool { return len(q.owed) > 0 }) {
		w.receiveDue()
		for _, sub := range w.subs {
			w.ackAll(sub)
		}
	}
	for len(w.subs) > 0 {
		w.closeSub(w.subs[0])
	}
}

func (w *walk) checkDeadLetters() {
	if w.h.LacksAdmin {
		return
	}
	for _, q := range w.queues {
		found := map[int]int{}
		for _, letter := range w.workers[0].listDead(q.name, 0) {
			number, _ := strconv.Atoi(string(letter.Body))
			found[number]++
		}
		if v := q.checkDead(found); v != nil {
			w.violated(&violation{v.promise, "on queue " + q.name + ", " + v.what})
		}
	}
}
