package conformance

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// marker is the body of a message sent behind others to prove their absence.
const marker = "marker"

// A receiver is a Consumer whose methods fail the case on an error.
type receiver struct {
	s    *scene
	cons messaging.Consumer
}

func (p *peer) consumer(id identity) receiver {
	p.s.t.Helper()
	cons, err := p.conn.Consumer(p.s.ctx, id)
	p.s.ok("Consumer", err)
	return receiver{p.s, cons}
}

// always returns a Handler with a fixed result. It acknowledges markers.
func always(st status, err error) messaging.Handler {
	return func(_ context.Context, d *delivery) (status, error) {
		if string(d.Body) == marker {
			return messaging.Ack, nil
		}
		return st, err
	}
}

// atFirst returns a Handler that runs h on first attempts and acknowledges
// later ones.
func atFirst(h messaging.Handler) messaging.Handler {
	return func(ctx context.Context, d *delivery) (status, error) {
		if d.Attempt > 1 {
			return messaging.Ack, nil
		}
		return h(ctx, d)
	}
}

// subscribe acknowledges each message.
func (r receiver) subscribe(cfg subConfig) *tap {
	r.s.t.Helper()
	return r.handle(cfg, always(messaging.Ack, nil))
}

// hold leaves each message Pending, for the case to settle.
func (r receiver) hold(cfg subConfig) *tap {
	r.s.t.Helper()
	return r.handle(cfg, func(context.Context, *delivery) (status, error) { return messaging.Pending, nil })
}

// handle shows each message to the case, then runs h.
func (r receiver) handle(cfg subConfig, h messaging.Handler) *tap {
	s := r.s
	s.t.Helper()
	tp := s.newTap()
	var err error
	tp.Subscription, err = r.cons.Subscribe(s.ctx, cfg, func(ctx context.Context, d *delivery) (status, error) {
		tp.record(ctx, d)
		st, err := h(ctx, d)
		if st == messaging.Pending {
			context.AfterFunc(s.ctx, func() { _ = d.Settle(messaging.Ack, nil) }) // or Close would wait for it
		}
		return st, err
	})
	s.ok("Subscribe", err)
	if cfg.Topic != "" || cfg.From != "" {
		s.queues[tp.Queue()] = true
	}
	return tp
}

// trySubscribe returns the error of a Subscribe that should not succeed.
func (r receiver) trySubscribe(cfg subConfig) error {
	return errOf(r.cons.Subscribe(r.s.ctx, cfg, always(messaging.Ack, nil)))
}

// A tap is a subscription whose deliveries the case reads one by one.
type tap struct {
	messaging.Subscription
	s        *scene
	arrivals *feed[arrival]
}

// newTap returns a tap on no subscription, for a handler to feed.
func (s *scene) newTap() *tap { return &tap{s: s, arrivals: newFeed[arrival]()} }

func (tp *tap) record(ctx context.Context, d *delivery) {
	tp.arrivals.add(arrival{delivery: d, s: tp.s, ctx: ctx, body: string(d.Body), at: time.Now()})
}

// An arrival is one delivery, seen as its handler began.
type arrival struct {
	*delivery
	s    *scene
	ctx  context.Context // the handler's
	body string          // as it was, whatever the handler did to it
	at   time.Time
}

func (tp *tap) next() arrival {
	tp.s.t.Helper()
	return take(tp.s, tp.arrivals, "a message")
}

// one returns the next delivery, which must have this body.
func (tp *tap) one(body string) arrival {
	tp.s.t.Helper()
	a := take(tp.s, tp.arrivals, fmt.Sprintf("the message %.60q", body))
	if a.body != body {
		tp.s.fatalf("got the message %.60q (%d bytes, attempt %d); want %.60q (%d bytes)", a.body, len(a.body), a.Attempt, body, len(body))
	}
	return a
}

// attempt is one that also checks the delivery's Attempt.
func (tp *tap) attempt(body string, n int) arrival {
	tp.s.t.Helper()
	a := tp.one(body)
	tp.s.equal("the Attempt of "+body, a.Attempt, n)
	return a
}

// expect returns the next deliveries, which must have these bodies in order.
func (tp *tap) expect(bodies ...string) []arrival {
	tp.s.t.Helper()
	arrivals := make([]arrival, len(bodies))
	for i, body := range bodies {
		arrivals[i] = tp.one(body)
	}
	return arrivals
}

// expectAnyOrder is expect for messages that may overtake each other.
func (tp *tap) expectAnyOrder(bodies ...string) []arrival {
	tp.s.t.Helper()
	return tp.collect(bodies, func(a arrival) {
		tp.s.t.Helper()
		tp.s.fatalf("got the message %.60q (attempt %d), which was not due or had come already", a.body, a.Attempt)
	})
}

// await is expectAnyOrder for after a cut, when duplicates are legal: it
// passes over whatever else arrives.
func (tp *tap) await(bodies ...string) []arrival {
	tp.s.t.Helper()
	return tp.collect(bodies, func(arrival) { tp.s.ok("waiting among other messages", tp.s.ctx.Err()) })
}

// collect returns the first delivery of each body, in the order of bodies.
func (tp *tap) collect(bodies []string, other func(arrival)) []arrival {
	tp.s.t.Helper()
	due := make(map[string]int, len(bodies))
	for i, body := range bodies {
		due[body] = i
	}
	arrivals := make([]arrival, len(bodies))
	for len(due) > 0 {
		a, ok := tp.arrivals.next(tp.s.patience)
		if !ok {
			first := slices.IndexFunc(arrivals, func(a arrival) bool { return a.delivery == nil })
			tp.s.fatalf("waited %v for %d of %d messages, such as %.60q", tp.s.patience, len(due), len(bodies), bodies[first])
		}
		if i, ok := due[a.body]; ok {
			arrivals[i] = a
			delete(due, a.body)
		} else {
			other(a)
		}
	}
	return arrivals
}

// seen returns the body of every delivery so far.
func (tp *tap) seen() []string {
	bodies := []string{}
	for _, a := range tp.arrivals.all() {
		bodies = append(bodies, a.body)
	}
	return bodies
}

func (tp *tap) close() {
	tp.s.t.Helper()
	tp.startClose().succeeds()
}

func (tp *tap) startClose() *task {
	return tp.s.start("the subscription's Close", func() error { return tp.Close(tp.s.ctx) })
}

func (tp *tap) expectStats(want messaging.Stats) {
	tp.s.t.Helper()
	tp.s.eventually("Stats", want, func() any { return tp.Stats() })
}

func (a arrival) settle(st status, cause error) {
	a.s.t.Helper()
	a.s.ok(fmt.Sprintf("Settle(%v) of %.60q", st, a.body), a.Settle(st, cause))
}

func (a arrival) ack()     { a.s.t.Helper(); a.settle(messaging.Ack, nil) }
func (a arrival) requeue() { a.s.t.Helper(); a.settle(messaging.Requeue, nil) }
func (a arrival) drop()    { a.s.t.Helper(); a.settle(messaging.Drop, errBoom) }
