package store

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = 2 * time.Minute

// A rig is a broker on a store, with one session.
type rig struct {
	testing.TB
	*broker.Session
	dir    string
	opts   Options
	limits broker.Options
	wrap   func(broker.Store) broker.Store
	store  *Store
	broker *broker.Broker
}

func newRig(tb testing.TB, queues ...string) *rig {
	return (&rig{TB: tb, dir: tb.TempDir()}).start(queues...)
}

func (r *rig) start(queues ...string) *rig {
	r.open()
	r.Cleanup(func() { _, _ = r.broker.Close(), r.store.Close() })
	for _, name := range queues {
		r.declare(messaging.Topology{Queues: []messaging.Queue{{Name: name}}})
	}
	return r
}

func (r *rig) open() {
	r.Helper()
	var err error
	r.store, err = r.opts.Open(r.dir)
	r.check(err)
	realm := r.store.Realm("main")
	if r.wrap != nil {
		realm = r.wrap(realm)
	}
	r.limits.Store = realm
	r.broker, err = broker.New(r.limits)
	r.check(err)
	r.Session = r.broker.Connect("", nil)
}

func (r *rig) stop() {
	r.Helper()
	r.check(r.broker.Close())
	r.check(r.store.Close())
}

func (r *rig) restart() {
	r.Helper()
	r.stop()
	r.open()
}

// crash restarts with only what was committed.
func (r *rig) crash() {
	r.Helper()
	r.check(r.store.Close())
	_ = r.broker.Close() // it fails if anything was unwritten
	r.open()
}

func (r *rig) check(err error) {
	if err != nil {
		r.Helper()
		r.Fatal(err)
	}
}

func (r *rig) sync() {
	r.Helper()
	r.check(r.broker.Sync(r.Context()))
}

func (r *rig) declare(t messaging.Topology) {
	r.Helper()
	_, err := r.Declare(t)
	r.check(err)
	r.sync()
}

// numbered makes messages like m whose IDs are the numbers from first.
func numbered(m messaging.Message, first, count int) []record.Record {
	records := make([]record.Record, count)
	for i := range records {
		m.ID = fmt.Sprint(first + i)
		records[i] = record.New(&driver.Outbound{Message: m}, "me")
	}
	return records
}

func toQueue(name string, size int) messaging.Message {
	return messaging.Message{Queue: name, Body: []byte(strings.Repeat("x", size))}
}

func (r *rig) publish(records []record.Record) error {
	result := make(chan error, 1)
	r.Publish(r.Context(), broker.Batch{Records: records}, func(err error) { result <- err })
	return <-result
}

func (r *rig) status(queue string) broker.QueueStatus {
	q, _ := r.broker.Queue(queue)
	return q
}

func (r *rig) expect(want broker.QueueStatus) {
	r.Helper()
	if want.Durable = true; r.status(want.Name) != want {
		r.Fatalf("the queue is %+v, want %+v", r.status(want.Name), want)
	}
}

type consumer struct {
	*broker.Stream
	r     *rig
	ready chan struct{}
	ended chan error
}

func (c *consumer) Ended(err error) { c.ended <- err }

func (c *consumer) Ready() {
	select {
	case c.ready <- struct{}{}:
	default:
	}
}

func (r *rig) consume(src broker.Source) *consumer {
	r.Helper()
	c := &consumer{r: r, ready: make(chan struct{}, 1), ended: make(chan error, 2)}
	var err error
	c.Stream, err = r.Consume(src, c)
	r.check(err)
	return c
}

func (c *consumer) next() broker.Delivery {
	for {
		if d, ok := c.Next(); ok {
			return d
		}
		select {
		case <-c.ready:
		case err := <-c.ended:
			panic(err)
		case <-time.After(patience):
			panic("no message came")
		}
	}
}

// drain settles the messages numbered from first, which must come in order.
func (r *rig) drain(queue string, first, count int, s driver.Settlement) {
	r.Helper()
	c := r.consume(broker.Source{Queue: queue, Prefetch: 512})
	defer c.Close()
	for i := range count {
		d := c.next()
		if id := d.Record.ID(); id != fmt.Sprint(first+i) {
			r.Fatalf("got message %s, want %d", id, first+i)
		}
		s.Tag = d.Tag
		c.Settle(s)
	}
}

var (
	ack   = driver.Settlement{}
	drop  = driver.Settlement{Outcome: driver.Dead, Reason: "bad"}
	later = driver.Settlement{Outcome: driver.Retry, Delay: time.Hour}
)
