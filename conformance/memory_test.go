package conformance

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/memory"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func memoryHarness(t *testing.T) Harness { return harnessOn(newBroker(t)) }

func newBroker(t *testing.T) *memory.Broker {
	broker := memory.NewBroker()
	t.Cleanup(broker.Close)
	return broker
}

func harnessOn(broker *memory.Broker) Harness {
	return Harness{
		Config: transport.Config{URL: broker.URL()},
		Native: map[string]any{"count": int64(7)},
		Dial: func(t testing.TB, cfg transport.Config) (driver.Connector, Network) {
			connector, network, err := memory.Dial(cfg)
			if err != nil {
				t.Fatal(err)
			}
			return connector, network
		},
	}
}

// inFakeTime runs each case in a bubble of its own.
func inFakeTime(t *testing.T, cases []testCase, newHarness func(*testing.T) Harness) {
	for _, c := range cases {
		t.Run(c.String(), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { c.run(t, newHarness(t)) })
		})
	}
}

func TestCasesHaveDistinctNamesAndCoverEveryPromise(t *testing.T) {
	names, counts := map[string]bool{}, map[promise]int{}
	for _, c := range append(sharedCases(), soloCases...) {
		if names[c.String()] {
			t.Errorf("two cases are named %v", c)
		}
		names[c.String()] = true
		counts[c.promise]++
	}
	for p := confirmed; p <= refusing; p++ {
		if counts[p] == 0 {
			t.Errorf("no case checks %v", p)
		}
	}
}

func TestSuiteIsFairToOddButLegalDrivers(t *testing.T) {
	for name, newHarness := range map[string]func(*testing.T) Harness{"Bare": bareHarness, "Sluggish": sluggishHarness} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			inFakeTime(t, slices.Concat(sharedCases(), soloCases, modelCases(defaultSeeds)), newHarness)
		})
	}
}

// bareHarness has a driver that lacks all that a driver may lack.
func bareHarness(t *testing.T) Harness {
	h := alteration{
		lacks: driver.Exchanges | driver.Mandatory | driver.Native,
		link:  func(l fullLink) driver.Link { return struct{ driver.Link }{l} },
	}.apply(memoryHarness(t))
	h.LacksAdmin = true
	return h
}

// sluggishHarness has a driver that is slow to send, counts its tags down,
// repeats its reports of presence and gives stale counts.
func sluggishHarness(t *testing.T) Harness {
	odd := wrapping(func(s *alteredStream, _ driver.Link) {
		s.next = func(in *driver.Inbound) bool {
			ok := s.Stream.Next(in)
			if ok {
				in.Tag = ^in.Tag
			}
			return ok
		}
		s.settle = func(st driver.Settlement) {
			st.Tag, st.Delay = ^st.Tag, st.Delay+st.Delay/2
			s.Stream.Settle(st)
		}
	})
	odd.send = func(ctx context.Context, l driver.Link, b *driver.Batch) error {
		time.Sleep(7 * time.Millisecond)
		return l.Send(ctx, b)
	}
	odd.watch = func(f func(bool)) func(bool) {
		return func(online bool) {
			f(online)
			f(online)
		}
	}
	odd.link = func(l fullLink) driver.Link { return &staleCounter{fullLink: l} }
	return odd.apply(memoryHarness(t))
}

// A staleCounter answers Inspect with the counts of the call before.
type staleCounter struct {
	fullLink
	earlier sync.Map
}

func (l *staleCounter) Inspect(ctx context.Context, queue string) (messaging.QueueInfo, error) {
	info, err := l.fullLink.Inspect(ctx, queue)
	if earlier, ok := l.earlier.Swap(queue, info); ok && err == nil {
		return earlier.(messaging.QueueInfo), nil
	}
	return info, err
}

// The promises that take minutes to show are checked in fake time alone.
func TestLongWaits(t *testing.T) {
	const defaultDeadline = 30 * time.Second
	timesOut := func(s *scene, what string, call func(context.Context) error) {
		began := time.Now()
		s.start(what, func() error { return call(context.Background()) }).fails(context.DeadlineExceeded)
		s.equal("the time that "+what+" took", time.Since(began).Round(time.Second), defaultDeadline)
	}
	inFakeTime(t, []testCase{
		{waiting, "PublishGivesUpAfter30Seconds", func(s *scene) {
			c := s.connect()
			c.goDown()
			timesOut(s, "Publish", func(ctx context.Context) error { return c.pub.Publish(ctx, onTopic("a", "a")) })
		}},
		{durability, "TemporaryQueueGoesAMinuteAfterItsConsumerVanishes", func(s *scene) {
			c, lost := s.connect(), s.connect()
			queue := lost.subscribe(subConfig{Topic: "a"}).Queue()
			time.Sleep(2 * driver.TemporaryQueueLife)
			lost.crash()
			time.Sleep(driver.TemporaryQueueLife - time.Second)
			c.toQueue(queue, "in time")
			time.Sleep(2 * time.Second)
			s.refused("Publish", c.try(onQueue(queue, "late")), messaging.ErrNoRoute)
		}},
		{durability, "DurableQueueOutlastsALongAbsence", func(s *scene) {
			me := identity{ID: "id"}
			checkCollects(s, me, me, subConfig{Topic: s.topic("a"), Durable: true}, func(p *peer) {
				p.crash()
				time.Sleep(time.Hour)
			})
		}},
		{retrying, "DefaultScheduleDoublesUpToFiveMinutes", func(s *scene) {
			c := s.connect()
			cfg := subConfig{Queue: c.newQueue("a"), Retry: messaging.RetryPolicy{MaxAttempts: -1}}
			tp := c.handle(cfg, always(messaging.Requeue, nil))
			last := tp.next().at
			for _, seconds := range []float64{1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300} {
				at := tp.next().at
				s.equal("the seconds before a retry", at.Sub(last).Seconds(), seconds)
				last = at
			}
		}},
		{calls, "CallGivesUpAfter30Seconds", func(s *scene) {
			c := s.connect()
			client, queue := c.caller(messaging.RPCConfig{}), c.newQueue()
			timesOut(s, "Call", func(ctx context.Context) error { return errOf(client.rpc.Call(ctx, onQueue(queue, "a"))) })
		}},
		{reconnecting, "SubscriptionReturnsAfterAnHoursOutage", func(s *scene) {
			c := s.connect()
			tp := c.subscribe(subConfig{Topic: "a"})
			c.goDown()
			time.Sleep(time.Hour)
			c.comeBack()
			c.toTopic("a", "a")
			tp.expect("a")
		}},
		{draining, "CloseGivesUpAfter30Seconds", func(s *scene) {
			c := s.connect()
			c.hold(subConfig{Queue: c.newQueue("a")}).expect("a")
			timesOut(s, "Close", c.conn.Close)
		}},
	}, func(t *testing.T) Harness {
		h := memoryHarness(t)
		h.Patience = time.Hour
		return h
	})
}

// A blocked broker blocks every case on it, so this one has its own.
func TestBlockedBroker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broker := newBroker(t)
		testCase{promise: waiting, check: func(s *scene) {
			c := s.connect()
			queue := c.newQueue("a")
			broker.Block()
			s.fails("the event", c.event(messaging.EventBlocked).Err, messaging.ErrBlocked)
			s.fails("Health", c.conn.Health(), messaging.ErrBlocked)
			s.refused("Publish", c.pub.Publish(s.briefly(), onQueue(queue, "late")), messaging.ErrBlocked)
			publish := s.start("Publish", func() error { return c.try(onQueue(queue, "b")) })
			tp := c.subscribe(subConfig{Queue: queue})
			tp.expect("a")
			synctest.Wait()
			publish.stillWaits()
			broker.Unblock()
			c.event(messaging.EventUnblocked)
			publish.succeeds()
			tp.expect("b")
		}}.run(t, harnessOn(broker))
	})
}

// A real link loses a confirm only by chance, so this driver loses them all.
func TestLostConfirms(t *testing.T) {
	resends := func(maxAttempts, want int) func(*scene) {
		return func(s *scene) {
			c := s.connect()
			tp := c.subscribe(subConfig{Queue: s.queue("q")})
			s.fails("Publish", c.publisher(pubConfig{MaxAttempts: maxAttempts}).try(onQueue(tp.Queue(), "a")), messaging.ErrUnconfirmed)
			synctest.Wait()
			copies := tp.arrivals.all()
			s.equal("the number of copies", len(copies), want)
			for _, a := range copies {
				s.equal("the ID of a resend", a.ID, copies[0].ID)
			}
		}
	}
	inFakeTime(t, []testCase{
		{confirmed, "MessageIsSentFiveTimesByDefault", resends(0, 5)},
		{confirmed, "MaxAttemptsBoundsTheResends", resends(2, 2)},
	}, func(t *testing.T) Harness {
		return mappingErrors(func(error) error { return messaging.ErrUnconfirmed }).apply(memoryHarness(t))
	})
}

// Standard error is the whole process's, so no shared case can watch it.
func TestWarningsGoToStandardErrorByDefault(t *testing.T) {
	captured, err := os.Create(filepath.Join(t.TempDir(), "stderr"))
	if err != nil {
		t.Fatal(err)
	}
	defer captured.Close()
	defer func(stderr *os.File) { os.Stderr = stderr }(os.Stderr)
	os.Stderr = captured

	testCase{promise: reporting, check: func(s *scene) {
		conn, err := transport.Open(s.ctx, s.h.Config.URL)
		s.ok("Open", err)
		c := &peer{s: s, conn: conn}
		c.consumer(identity{}).handle(subConfig{Queue: s.connect().newQueue("a"), Retry: never}, always(messaging.Requeue, errBoom)).expect("a")
		c.close()
		log, err := os.ReadFile(captured.Name())
		s.ok("reading standard error", err)
		s.mentions("standard error", string(log), errBoom.Error())
		s.equal("the number of lines", bytes.Count(log, []byte("\n")), 1)
	}}.run(t, memoryHarness(t))
}
