package faulttest

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

const consumerName = "worker"

// setup is what differs between scenes.
type setup struct {
	vhost      rabbittest.Vhost
	addrs      []string      // the vhost's node if empty
	query      string        // for the URL, with its "?"
	retryDelay time.Duration // 100 ms if zero
	publishers int           // on each route: 1 if zero
	// convicts allows so many lost links that a sound message may be taken
	// for one that kills its consumer.
	convicts bool
}

// A scene is one connection that uses everything which has to survive a fault:
// a named consumer of a work queue and of a topic, with retries and dead
// letters, a named publisher, and both ends of an RPC. A test starts one,
// breaks something while its load runs, and calls finish.
type scene struct {
	setup
	t         *testing.T
	conn      messaging.Connection
	publisher messaging.Publisher
	consumer  messaging.Consumer
	rpc       messaging.RPC
	subs      []messaging.Subscription
	ledger    *ledger
	events    *eventLog
	stopLoad  func()

	closed, baseline footprint
}

// footprint is what a scene holds, here and at the broker.
type footprint struct{ goroutines, sockets, channels int }

// startProxied starts a scene on the shared node, behind a proxy.
func startProxied(t *testing.T, with setup) (*scene, *faultnet.Proxy) {
	t.Helper()
	return startProxiedOn(t, rabbittest.Shared(t), with)
}

func startProxiedOn(t *testing.T, node *rabbittest.Node, with setup) (*scene, *faultnet.Proxy) {
	t.Helper()
	with.vhost = node.Vhost(t)
	proxy := faultnet.Start(t, node.Addr())
	with.addrs = []string{proxy.Addr()}
	return startScene(t, with), proxy
}

// startScene connects, takes a baseline once everything has been used, and
// leaves the load running.
func startScene(t *testing.T, with setup) *scene {
	t.Helper()
	adoptGoroutines(t)
	with.retryDelay = cmp.Or(with.retryDelay, 100*time.Millisecond)
	s := &scene{setup: with, t: t, ledger: &ledger{retryDelay: with.retryDelay}, stopLoad: func() {}}
	s.closed.goroutines, _ = goroutines(t)
	s.conn, s.events = open(t, with.vhost.URL(with.addrs...)+with.query)
	t.Cleanup(func() { s.stopLoad() })

	ctx := within(t, patience)
	var err error
	s.consumer, err = s.conn.Consumer(ctx, messaging.ConsumerConfig{Name: consumerName})
	check(t, err)
	retry := messaging.RetryPolicy{Delay: with.retryDelay, Backoff: 1}
	s.subscribe(messaging.SubscriptionConfig{Queue: jobsQueue, Concurrency: 4, Retry: retry}, s.handler(viaQueue))
	s.subscribe(messaging.SubscriptionConfig{Topic: "events/#", Retry: retry}, s.handler(viaTopic))
	s.subscribe(messaging.SubscriptionConfig{Queue: echoQueue, Retry: retry}, echo)
	s.publisher, err = s.conn.Publisher(ctx, messaging.PublisherConfig{Name: "source"})
	check(t, err)
	s.rpc, err = s.conn.RPC(ctx, messaging.RPCConfig{})
	check(t, err)

	// A fault may call for a queue's side queues, so each gets them now.
	check(t, s.publisher.Publish(ctx, messaging.Message{Queue: echoQueue}))
	s.startLoad()
	s.awaitProgress(50)
	eventually(t, s.retriesAreTended)
	s.rebase()
	s.ledger.figures()
	s.startLoad()
	s.awaitProgress(5)
	return s
}

// retriesAreTended returns nil once each subscription consumes the last of its retry queues.
func (s *scene) retriesAreTended() error {
	queues, err := s.vhost.Queues()
	tended := 0
	for _, q := range queues {
		if strings.HasPrefix(q.Name, "ferry.retry-long.") && q.Consumers > 0 {
			tended++
		}
	}
	if err == nil && tended < len(s.subs) {
		err = fmt.Errorf("%d of %d subscriptions consume their retries", tended, len(s.subs))
	}
	return err
}

func (s *scene) handler(r route) messaging.Handler {
	return func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		return s.ledger.handle(r, d), nil
	}
}

func (s *scene) subscribe(cfg messaging.SubscriptionConfig, h messaging.Handler) messaging.Subscription {
	s.t.Helper()
	sub, err := s.consumer.Subscribe(within(s.t, patience), cfg, h)
	check(s.t, err)
	s.subs = append(s.subs, sub)
	return sub
}

// rebase drains, and takes what the scene then holds as its baseline.
func (s *scene) rebase() {
	s.t.Helper()
	s.drain()
	eventually(s.t, func() (err error) {
		if err = s.conn.Health(); err == nil {
			s.baseline, _, err = s.footprint()
		}
		return err
	})
}

// drain stops the load and waits until every confirmed message is handled or
// a dead letter, and the subscriptions' queues are empty.
func (s *scene) drain() {
	s.t.Helper()
	s.stopLoad()
	var dead map[string]messaging.DeadLetter
	eventually(s.t, func() (err error) {
		if err := s.idle(); err != nil {
			return err
		}
		if dead, err = s.deadLetters(); err != nil {
			return err
		}
		return s.ledger.outstanding(dead)
	})
	for id, letter := range dead {
		n, err := strconv.Atoi(id)
		check(s.t, err)
		if !dropped(n) && (!s.convicts || letter.Reason != driver.PoisonReason) {
			s.t.Errorf("message %s was not dropped, yet is a dead letter: %s", id, letter.Reason)
		}
	}
}

// idle says which subscription's queue is not empty with exactly one consumer.
func (s *scene) idle() error {
	queues, err := s.vhost.Queues()
	if err != nil {
		return err
	}
	byName := map[string]rabbittest.Queue{}
	for _, q := range queues {
		byName[q.Name] = q
	}
	for _, sub := range s.subs {
		if q := byName[sub.Queue()]; q.Consumers != 1 || q.Ready+q.Unacked != 0 {
			return fmt.Errorf("queue %s is not empty with one consumer; the queues are %+v", sub.Queue(), queues)
		}
	}
	return nil
}

func (s *scene) deadLetters() (map[string]messaging.DeadLetter, error) {
	dead := map[string]messaging.DeadLetter{}
	for _, sub := range s.subs[:viaTopic+1] {
		letters, err := s.conn.Admin().DeadLetters(within(s.t, patience), sub.Queue(), 0)
		if err != nil {
			return nil, err
		}
		for _, letter := range letters {
			dead[letter.ID] = letter
		}
	}
	return dead, nil
}

func (s *scene) footprint() (f footprint, stacks string, err error) {
	connections, err := s.vhost.Connections()
	for _, c := range connections {
		f.sockets++
		f.channels += c.Channels
	}
	f.goroutines, stacks = goroutines(s.t)
	return f, stacks, err
}

func (s *scene) awaitFootprint(limit footprint) {
	s.t.Helper()
	eventually(s.t, func() error {
		now, stacks, err := s.footprint()
		if err == nil && (now.goroutines > limit.goroutines || now.sockets > limit.sockets || now.channels > limit.channels) {
			err = fmt.Errorf("the scene holds %+v, up from %+v:\n%s", now, limit, stacks)
		}
		return err
	})
}

// finish checks, once the fault is over, that the running load recovers and
// that nothing is lost, doubled or left behind.
func (s *scene) finish() {
	s.t.Helper()
	s.awaitProgress(25)
	s.drain()
	s.t.Log(s.ledger.figures())
	eventually(s.t, s.conn.Health)
	for _, sub := range s.subs {
		check(s.t, sub.Err())
	}
	s.awaitFootprint(s.baseline)
	s.awaitName()
	check(s.t, s.ledger.audit())
	check(s.t, onTime(s.t, "Close", patience, s.conn.Close))
	s.awaitFootprint(s.closed)
}

// awaitName waits until another connection sees the consumer's name as held.
func (s *scene) awaitName() {
	s.t.Helper()
	observer, _ := open(s.t, s.vhost.URL())
	online := make(chan struct{})
	seen := sync.OnceFunc(func() { close(online) })
	_, err := observer.Watch(within(s.t, patience), messaging.RoleConsumer, consumerName, func(is bool) {
		if is {
			seen()
		}
	})
	check(s.t, err)
	receive(s.t, "the consumer's name to be online", online)
	check(s.t, observer.Close(within(s.t, patience)))
}

// open connects, and prints the connection's last events if the test fails.
func open(t *testing.T, url string) (messaging.Connection, *eventLog) {
	t.Helper()
	events := new(eventLog)
	conn, err := transport.Config{URL: url, OnEvent: events.add, ConnectTimeout: patience}.Open(t.Context())
	check(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the last events:\n%s", events)
		}
		_ = onTime(t, "Close", callLimit, conn.Close)
	})
	return conn, events
}

// eventLog keeps a connection's events.
type eventLog struct {
	mu     sync.Mutex
	counts [messaging.EventWarning + 1]int
	lines  []string
}

func (l *eventLog) add(e messaging.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.counts[e.Kind]++
	if e.MessageID == "" {
		l.lines = append(l.lines, fmt.Sprintln(time.Now().Format("15:04:05.000"), e.Kind, e.Queue, e.Err))
	}
}

func (l *eventLog) count(kind messaging.EventKind) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.counts[kind]
}

// expect runs cause, and waits for one more event of this kind.
func (l *eventLog) expect(t *testing.T, kind messaging.EventKind, cause func()) {
	t.Helper()
	before := l.count(kind)
	cause()
	eventually(t, func() error {
		if l.count(kind) == before {
			return fmt.Errorf("no %q event", kind)
		}
		return nil
	})
}

func (l *eventLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Join(l.lines[max(0, len(l.lines)-30):], "")
}
