package conformance

import (
	"context"
	"errors"
	"slices"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

// A peer stands for one process: a connection with a network of its own, and
// a nameless publisher and consumer. Its methods fail the case on an error.
type peer struct {
	sender
	receiver
	s       *scene
	conn    messaging.Connection
	admin   messaging.Admin
	network Network
	events  *feed[messaging.Event]
}

func (s *scene) connect() *peer {
	s.t.Helper()
	return s.connectWithin(s.ctx, nil)
}

// connectWithin is connect with a context for Open, and a say in the Config.
func (s *scene) connectWithin(ctx context.Context, adjust func(*transport.Config)) *peer {
	s.t.Helper()
	cfg := s.h.Config
	if adjust != nil {
		adjust(&cfg)
	}
	connector, network := s.h.Dial(s.t, cfg)
	return s.open(ctx, cfg, connector, network)
}

func (s *scene) open(ctx context.Context, cfg transport.Config, connector driver.Connector, network Network) *peer {
	s.t.Helper()
	p := &peer{s: s, network: network, events: newFeed[messaging.Event]()}
	cfg.OnEvent = p.events.add
	conn, err := cfg.OpenConnector(ctx, connector)
	s.ok("Open", err)
	p.conn, p.admin = conn, conn.Admin()
	s.peers = append(s.peers, p)
	p.sender, p.receiver = p.publisher(pubConfig{}), p.consumer(identity{})
	return p
}

func (p *peer) close() {
	p.s.t.Helper()
	p.s.start("Close", func() error { return p.conn.Close(p.s.ctx) }).succeeds()
}

// crash ends the process as far as the broker can tell.
func (p *peer) crash() {
	p.network.Down()
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = p.conn.Close(ctx) // with no link and no time, it only stops the goroutines
}

// goDown begins an outage, and waits until the connection has noticed.
func (p *peer) goDown() {
	p.s.t.Helper()
	p.network.Down()
	p.s.eventually("Health reports the outage", true, func() any { return p.conn.Health() != nil })
}

// comeBack ends an outage, and waits until the connection has recovered.
func (p *peer) comeBack() {
	p.s.t.Helper()
	p.network.Restore()
	p.s.eventually("Health after the outage", nil, func() any { return p.conn.Health() })
}

// bounce puts the connection on a new link.
func (p *peer) bounce() {
	p.s.t.Helper()
	p.goDown()
	p.comeBack()
}

// event returns the next event of this kind, passing over the others.
func (p *peer) event(kind messaging.EventKind) messaging.Event {
	p.s.t.Helper()
	for {
		if e := take(p.s, p.events, "the event "+kind.String()); e.Kind == kind {
			return e
		}
		p.s.ok("waiting for the event "+kind.String(), p.s.ctx.Err())
	}
}

// expectNoEvent checks that there has been no event of this kind so far.
func (p *peer) expectNoEvent(kind messaging.EventKind) {
	p.s.t.Helper()
	for _, e := range p.events.all() {
		if e.Kind == kind {
			p.s.fatalf("got the event %q, with the error %v; want none", kind, e.Err)
		}
	}
}

func (p *peer) declare(t topology) {
	p.s.t.Helper()
	p.s.ok("Declare", p.admin.Declare(p.s.ctx, t))
}

// newQueue declares the case's queue "q", and puts a message on it for each body.
func (p *peer) newQueue(bodies ...string) string {
	p.s.t.Helper()
	queue := p.s.queue("q")
	p.declare(queueOnly(messaging.Queue{Name: queue}))
	if len(bodies) > 0 {
		p.toQueue(queue, bodies...)
	}
	return queue
}

func queueOnly(q messaging.Queue) topology { return topology{Queues: []messaging.Queue{q}} }

// expectNoMore proves that the taps have nothing further coming, by sending a
// marker behind whatever their queues hold.
func (p *peer) expectNoMore(taps ...*tap) {
	p.s.t.Helper()
	for _, tp := range taps {
		p.toQueue(tp.Queue(), marker)
		_ = tp.expect(marker)[0].Settle(messaging.Ack, nil) // ErrClosed if the handler settled it
	}
}

// expectNoRetry proves that no retry is on its way to tp, which holds its
// messages and retries soon, by sending a marker through a retry behind it.
func (p *peer) expectNoRetry(tp *tap) {
	p.s.t.Helper()
	p.toQueue(tp.Queue(), marker)
	tp.one(marker).requeue()
	tp.one(marker).ack()
}

// expectEmpty proves that a queue with no subscription holds nothing.
func (p *peer) expectEmpty(queue string) {
	p.s.t.Helper()
	tp := p.subscribe(subConfig{Queue: queue})
	p.expectNoMore(tp)
	tp.close()
}

// expectGone waits until there is no such queue.
func (p *peer) expectGone(queue string) {
	p.s.t.Helper()
	p.s.eventually("the queue "+queue+" is gone", true, func() any {
		if p.s.h.LacksAdmin {
			return errors.Is(p.try(onQueue(queue, marker)), messaging.ErrNoRoute)
		}
		return errors.Is(errOf(p.admin.Inspect(p.s.ctx, queue)), messaging.ErrNotFound)
	})
}

func (p *peer) expectCounts(queue string, want messaging.QueueInfo) {
	p.s.t.Helper()
	p.s.eventually("Inspect", want, func() any { return p.inspect(queue) })
}

func (p *peer) inspect(queue string) messaging.QueueInfo {
	p.s.t.Helper()
	info, err := p.admin.Inspect(p.s.ctx, queue)
	p.s.ok("Inspect", err)
	return info
}

// expectDead waits until the queue's dead letters have these bodies.
func (p *peer) expectDead(queue string, bodies ...string) (letters []messaging.DeadLetter) {
	p.s.t.Helper()
	p.s.eventually("the dead letters", append([]string{}, bodies...), func() any {
		letters = p.listDead(queue, 0)
		return deadBodies(letters)
	})
	return letters
}

func (p *peer) listDead(queue string, limit int) []messaging.DeadLetter {
	p.s.t.Helper()
	letters, err := p.admin.DeadLetters(p.s.ctx, queue, limit)
	p.s.ok("DeadLetters", err)
	return letters
}

func deadBodies(letters []messaging.DeadLetter) []string {
	bodies := make([]string, len(letters))
	for i, letter := range letters {
		bodies[i] = string(letter.Body)
	}
	return bodies
}

// replay replays dead letters, and checks their count.
func (p *peer) replay(queue string, want int, ids ...string) {
	p.s.t.Helper()
	n, err := p.admin.Replay(p.s.ctx, queue, ids...)
	p.s.ok("Replay", err)
	p.s.equal("the count from Replay", n, want)
}

// get takes the message with this body from the front of a queue.
func (p *peer) get(queue, body string) arrival {
	p.s.t.Helper()
	d, err := p.admin.Get(p.s.ctx, queue)
	p.s.ok("Get", err)
	p.s.equal("the body from Get", string(d.Body), body)
	return arrival{delivery: d, s: p.s, body: body}
}

// A sender is a Publisher whose methods fail the case on an error.
type sender struct {
	s   *scene
	pub messaging.Publisher
}

func (p *peer) publisher(cfg pubConfig) sender {
	p.s.t.Helper()
	pub, err := p.conn.Publisher(p.s.ctx, cfg)
	p.s.ok("Publisher", err)
	return sender{p.s, pub}
}

// try leaves the error to its caller, which may be any goroutine.
func (o sender) try(msgs ...message) error { return o.pub.Publish(o.s.ctx, msgs...) }

func (o sender) send(msgs ...message) {
	o.s.t.Helper()
	o.s.ok("Publish", o.try(msgs...))
}

func (o sender) toQueue(queue string, bodies ...string) {
	o.s.t.Helper()
	o.send(copies(message{Queue: queue}, bodies...)...)
}

func (o sender) toTopic(topic string, bodies ...string) {
	o.s.t.Helper()
	o.send(copies(message{Topic: topic}, bodies...)...)
}

// expectBatch publishes msgs together, and checks each one's outcome.
func (o sender) expectBatch(msgs []message, want ...error) {
	o.s.t.Helper()
	err := o.try(msgs...)
	batch, ok := errors.AsType[*messaging.BatchError](err)
	if !ok || len(batch.Errs) != len(msgs) {
		o.s.fatalf("Publish gave the error %v; want a BatchError with %d entries", err, len(msgs))
	}
	if !slices.EqualFunc(batch.Errs, want, errors.Is) {
		o.s.fatalf("the BatchError holds %v; want %v", batch.Errs, want)
	}
}
