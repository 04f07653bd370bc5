package memory

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"sync"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

// capacity bounds the bytes of a broker's messages.
const capacity = 1 << 30

// A Broker is an in-process broker for one test. It records what passes
// through it, and fails on command. It is safe for concurrent use.
type Broker struct {
	name    string
	kit     bool // made by NewBroker; others record nothing
	engine  *broker.Broker
	network Network

	mu         sync.Mutex // is taken before the engine's lock
	published  []broker.Delivery
	refusals   []error
	duplicates int
	subscribed map[<-chan struct{}]string // the queue of each subscription, by its Done

	deadMu sync.Mutex // is taken under the engine's lock
	dead   []broker.DeadLetter
}

func newBroker(name string, kit bool) *Broker {
	b := &Broker{name: name, kit: kit, subscribed: map[<-chan struct{}]string{}}
	opts := broker.Options{MaxQueueBytes: capacity, MaxMemoryBytes: capacity}
	if kit {
		opts.OnDeadLetter = func(_ string, d broker.DeadLetter) {
			b.deadMu.Lock()
			defer b.deadMu.Unlock()
			b.dead = append(b.dead, d)
		}
	}
	b.engine, _ = broker.New(opts) // only a store can fail
	return b
}

// TB is what this package needs of a *testing.T or *testing.B.
type TB interface {
	Helper()
	Cleanup(func())
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// Open gives a test a Broker of its own and a connection to it. Both are closed
// when the test ends. Under testing/synctest, call it inside the bubble.
func Open(t TB) (messaging.Connection, *Broker) {
	t.Helper()
	b := NewBroker()
	t.Cleanup(b.Close)
	conn, err := transport.Open(context.Background(), b.URL())
	if err != nil {
		t.Fatalf("memory: %v", err)
	}
	t.Cleanup(func() {
		b.Unblock()
		if err := conn.Close(context.Background()); err != nil {
			t.Errorf("memory: the connection did not close cleanly: %v", err)
		}
	})
	return conn, b
}

// NewBroker starts a Broker with a name of its own, for code that opens its own
// connections from a URL. The caller closes it.
func NewBroker() *Broker { return brokerNamed("test-"+rand.Text(), true) }

// URL reaches this Broker.
func (b *Broker) URL() string { return scheme + b.name }

// Close ends the Broker and its links. Close its connections first.
func (b *Broker) Close() {
	registry.Lock()
	if registry.brokers[b.name] == b {
		delete(registry.brokers, b.name)
	}
	registry.Unlock()
	_ = b.engine.Close() // only a store can fail
}

// Wait returns once all work is done: every message that has a subscription,
// and whatever its handler publishes, is acknowledged, a dead letter or
// expired. It waits through retries, for Pending messages, and for
// subscriptions to come back after Cut or Down. It does not wait for a queue
// that nobody consumes, or for a NoAck handler to return.
//
// If ctx ends first, the error names the queues that still have work.
func (b *Broker) Wait(ctx context.Context) error {
	for {
		changed := make(chan struct{})
		b.engine.OnChange(func() { close(changed) })
		busy, ended := b.busyQueues()
		if len(busy) == 0 {
			return nil
		}
		select {
		case <-changed:
		case <-ended:
		case <-ctx.Done():
			return fmt.Errorf("memory: waiting for %s: %w", strings.Join(busy, " and "), ctx.Err())
		}
	}
}

// busyQueues also returns the Done of a subscription that has work, since one
// that ends during an outage does so without a change at the broker.
func (b *Broker) busyQueues() (busy []string, ended <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	wanted := map[string]<-chan struct{}{}
	for done, queue := range b.subscribed {
		select {
		case <-done:
			delete(b.subscribed, done)
		default:
			wanted[queue] = done
		}
	}
	for _, q := range b.engine.Queues() {
		if done := wanted[q.Name]; q.Unsettled > 0 || q.Ready+q.Waiting > 0 && done != nil {
			ended = done
			busy = append(busy, fmt.Sprintf("queue %q (%d ready, %d unsettled, %d to be retried)", q.Name, q.Ready, q.Unsettled, q.Waiting))
		}
	}
	return busy, ended
}

// Published returns every message whose publish has succeeded, in order,
// whether or not it reached a queue. Replies are left out.
func (b *Broker) Published() []messaging.Message {
	b.mu.Lock()
	defer b.mu.Unlock()
	var messages []messaging.Message
	for i := range b.published {
		var in driver.Inbound
		decode(&b.published[i], &in)
		messages = append(messages, in.Message)
	}
	return messages
}

// DeadLetters returns every message that has become a dead letter, in any queue
// and in order, even if it was replayed or its queue deleted since.
func (b *Broker) DeadLetters() []messaging.DeadLetter {
	b.deadMu.Lock()
	defer b.deadMu.Unlock()
	return decodeDeadLetters(b.dead)
}

// Cut drops every link with no goodbye, as a network fault does. Unsettled
// messages go back to their queues, and connections repair themselves.
func (b *Broker) Cut() { b.network.Cut() }

// Down is Cut, and also refuses new links until Restore: an outage.
func (b *Broker) Down() { b.network.Down() }

// Restore ends an outage.
func (b *Broker) Restore() { b.network.Restore() }

func (b *Broker) noteSubscription(done <-chan struct{}, queue string) {
	if b.kit && done != nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.subscribed[done] = queue
	}
}

// Block makes publishes wait, as a broker that is short of memory does, and
// fail with messaging.ErrBlocked at their deadline. Consumers carry on.
func (b *Broker) Block() { b.engine.Block("the test has blocked it") }

// Unblock ends a Block.
func (b *Broker) Unblock() { b.engine.Block("") }

// RefuseNext refuses the next message that is published, with err. Each call
// refuses one more. As ever, a publisher sends the message again if err is
// messaging.ErrUnconfirmed or ErrBlocked, and returns any other.
func (b *Broker) RefuseNext(err error) {
	if err == nil {
		panic("memory: RefuseNext needs an error")
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refusals = append(b.refusals, err)
}

// DuplicateNext delivers the next message that is published twice, with one ID,
// as happens when a confirm is lost. Each call duplicates one more.
func (b *Broker) DuplicateNext() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.duplicates++
}

// intercept sends one message, with the faults that are due, and records it.
func (b *Broker) intercept(m broker.Delivery, send func() error) (err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.refusals) > 0 {
		err, b.refusals = b.refusals[0], b.refusals[1:]
		return err
	}
	if err := send(); err != nil {
		return err
	}
	b.published = append(b.published, m)
	if b.duplicates > 0 && send() == nil {
		b.duplicates--
	}
	return nil
}
