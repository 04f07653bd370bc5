package broker

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// The conformance suite covers the engine through the memory driver. These
// tests cover what it cannot reach.

type rig struct {
	*testing.T
	*Session
}

// inBubble runs f with fake time, and fails if a goroutine is left.
func inBubble(t *testing.T, opts Options, f func(r rig)) {
	synctest.Test(t, func(t *testing.T) {
		b, err := New(opts)
		r := rig{t, b.Connect("token", nil)}
		r.ok(err)
		defer b.Close()
		f(r)
		for _, q := range b.Queues() {
			r.ok(b.Connect("", nil).DeleteQueue(q.Name))
		}
		if b.unstored != 0 || len(b.clock.alarms) != 0 || len(b.router.topics) != 0 {
			t.Errorf("with no queue, %d bytes, %d alarms and %d tries are left", b.unstored, len(b.clock.alarms), len(b.router.topics))
		}
	})
}

func (r rig) ok(err error) {
	r.Helper()
	r.is(err, nil)
}

func (r rig) is(err, want error, mentions ...string) {
	r.Helper()
	if !errors.Is(err, want) || slices.ContainsFunc(mentions, func(s string) bool { return !strings.Contains(err.Error(), s) }) {
		r.Fatalf("got the error %v, want %v mentioning %q", err, want, mentions)
	}
}

func (r rig) equal(got, want any) {
	r.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.Fatalf("got %v, want %v", got, want)
	}
}

type args = map[string]any

func (r rig) declareQueue(q messaging.Queue) error {
	_, err := r.Declare(messaging.Topology{Queues: []messaging.Queue{q}})
	return err
}

func (r rig) declare(t messaging.Topology) {
	r.Helper()
	_, err := r.Declare(t)
	r.ok(err)
}

// send publishes m once for each letter of ids.
func (r rig) send(m messaging.Message, ids string) error {
	var batch Batch
	for _, id := range ids {
		m.ID = string(id)
		batch.Records = append(batch.Records, record.New(&driver.Outbound{Message: m}, ""))
	}
	return r.Send(batch)
}

type quiet struct{}

func (quiet) Ready()      {}
func (quiet) Ended(error) {}

func (r rig) consume(src Source) *Stream {
	r.Helper()
	st, err := r.Consume(src, quiet{})
	r.ok(err)
	return st
}

// arrived returns the IDs that are there for Next.
func arrived(st *Stream) (ids string) {
	for d, ok := st.Next(); ok; d, ok = st.Next() {
		ids += d.Record.ID()
	}
	return ids
}

// take empties a queue and returns its IDs.
func (r rig) take(queue string) string {
	st := r.consume(Source{Queue: queue, NoAck: true})
	defer st.Close()
	return arrived(st)
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

var toQ = messaging.Message{Queue: "q"}

func TestHandBacksKeepTheFirstOrder(t *testing.T) {
	inBubble(t, Options{}, func(r rig) {
		a, b := r.consume(Source{Queue: "q", Prefetch: 2}), r.consume(Source{Queue: "q", Prefetch: 3})
		r.ok(r.send(toQ, "abcdefg"))
		r.equal([]string{arrived(a), arrived(b)}, []string{"ac", "bde"})
		a.Cancel()
		b.Close()
		a.Drop()
		r.equal(r.take("q"), "abcdefg")
	})
}

func TestOneOldMessageDoesNotMakeAStreamGrow(t *testing.T) {
	inBubble(t, Options{}, func(r rig) {
		st := r.consume(Source{Queue: "q", Prefetch: 4})
		for tag := range uint64(1000) {
			r.ok(r.send(toQ, "a"))
			if tag > 1 {
				st.Settle(driver.Settlement{Tag: tag}, driver.Settlement{Tag: tag}, driver.Settlement{Tag: 1 << 63}, driver.Settlement{})
			}
		}
		st.Settle(driver.Settlement{Tag: 1})
		r.equal([]any{st.unsettled, r.b.Stats().Acked, cap(st.held) < 20}, []any{1, 999, true})
	})
}

func TestBounds(t *testing.T) {
	inBubble(t, Options{PrefetchBytes: 1500, MaxQueueBytes: 3000, MaxMemoryBytes: 4000, MaxQueues: 2}, func(r rig) {
		st, large := r.consume(Source{Queue: "q", Prefetch: 100}), messaging.Message{Queue: "q", Body: make([]byte, 1000)}
		r.ok(r.send(large, "abc"))
		r.equal(arrived(st), "ab")
		r.is(r.send(large, "d"), messaging.ErrUnconfirmed, `"q"`, "3000")
		st.Settle(driver.Settlement{Tag: 1})
		r.ok(r.send(large, "d"))

		r.ok(r.declareQueue(messaging.Queue{Name: "other"}))
		large.Queue = "other"
		r.ok(r.send(large, "e"))
		r.is(r.send(large, "f"), messaging.ErrUnconfirmed, `"other"`, "4000")
		r.is(r.declareQueue(messaging.Queue{Name: "third"}), messaging.ErrInvalid, "2 queues")
	})
}

func TestATokenEvictsItsGhost(t *testing.T) {
	inBubble(t, Options{}, func(r rig) {
		_, err := r.Claim(messaging.RoleConsumer, "me")
		r.ok(err)
		r.consume(Source{Queue: "q"})
		r.ok(r.send(toQ, "a"))
		_, err = r.b.Connect("rival", nil).Claim(messaging.RoleConsumer, "me")
		r.is(err, messaging.ErrNameTaken)

		again := rig{r.T, r.b.Connect("token", nil)}
		r.is(r.Err(), ErrReplaced)
		r.is(r.send(toQ, "b"), driver.ErrLinkDown)
		_, err = again.Claim(messaging.RoleConsumer, "me")
		r.ok(err)
		r.equal(again.take("q"), "a")
	})
}

func TestATemporaryQueueOutlivesItsConsumerByAMinute(t *testing.T) {
	inBubble(t, Options{}, func(r rig) {
		src := Source{Queue: "q", Kind: driver.Temporary, Pattern: "#"}
		r.consume(src).Drop()
		pass(driver.TemporaryQueueLife - 1)
		st := r.consume(src)
		pass(time.Hour)
		st.Drop()
		pass(driver.TemporaryQueueLife - 1)
		r.ok(r.send(toQ, "a"))
		pass(1)
		r.is(r.send(toQ, "b"), messaging.ErrNoRoute)
	})
}

func TestRetriesComeDueInOrderOnFewAlarms(t *testing.T) {
	inBubble(t, Options{}, func(r rig) {
		const count = 3 * sweepLimit
		st := r.consume(Source{Queue: "q", Prefetch: count})
		r.ok(r.send(toQ, strings.Repeat("ab", count/2)))
		for tag := range uint64(count) {
			st.Settle(driver.Settlement{Tag: tag + 1, Outcome: driver.Retry, Delay: time.Duration(2-tag%2) * time.Minute})
		}
		arrived(st)
		r.equal(len(r.b.clock.alarms), 2)
		pass(time.Minute - 1)
		r.equal(arrived(st), "")
		pass(2 * time.Minute)
		r.equal(arrived(st) == strings.Repeat("b", count/2)+strings.Repeat("a", count/2), true)
	})
}

func TestExpiryRejectionAndOverflowGoToTheDeadLetterExchange(t *testing.T) {
	inBubble(t, Options{}, func(r rig) {
		r.declare(messaging.Topology{
			Queues: []messaging.Queue{{Name: "dead"}, {Name: "q", Arguments: args{
				"x-message-ttl": int32(1000), "x-max-length": 2.0, "x-dead-letter-exchange": "amq.direct", "x-dead-letter-routing-key": "k",
			}}},
			Bindings: []messaging.Binding{{Exchange: "amq.direct", Queue: "dead", RoutingKey: "k"}},
		})
		r.ok(r.send(toQ, "abc"))
		r.equal(r.take("dead"), "a")
		st := r.consume(Source{Queue: "q", Kind: driver.Existing, Prefetch: 1})
		st.Cancel()
		st.Settle(driver.Settlement{Tag: 1, Outcome: driver.Dead})
		pass(time.Second - 1)
		r.equal(r.take("dead"), "b")
		pass(1)
		d, _, err := r.Get("dead")
		r.ok(err)
		r.equal([]any{d.Record.ID(), d.Record.Route()}, []any{"c", record.Route{Form: record.ToExchange, Address: "amq.direct", RoutingKey: "k"}})
	})
}

func TestALargeBatchOverflowsToTheLimit(t *testing.T) {
	inBubble(t, Options{}, func(r rig) {
		r.ok(r.declareQueue(messaging.Queue{Name: "q", Arguments: args{"x-max-length": 2}}))
		r.ok(r.send(toQ, strings.Repeat("a", 3*sweepLimit)+"bc"))
		pass(time.Millisecond)
		r.equal(r.take("q"), "bc")
	})
}

func TestADeadLetterCycleEndsUnlessAConsumerRejects(t *testing.T) {
	inBubble(t, Options{}, func(r rig) {
		forward := func(name, to string) messaging.Queue {
			return messaging.Queue{Name: name, Arguments: args{"x-message-ttl": 1000, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": to}}
		}
		r.declare(messaging.Topology{Queues: []messaging.Queue{forward("q", "wait"), forward("wait", "q")}})
		st := r.consume(Source{Queue: "q", Kind: driver.Existing})
		r.ok(r.send(toQ, "a"))
		for tag := range uint64(3) {
			r.equal(arrived(st), "a")
			st.Settle(driver.Settlement{Tag: tag + 1, Outcome: driver.Dead})
			pass(time.Second)
		}
		st.Close()
		pass(time.Minute)
		r.equal(r.b.Stats().Ready, 0)
	})
}

func TestExchangeCyclesAndAlternates(t *testing.T) {
	inBubble(t, Options{}, func(r rig) {
		r.declare(messaging.Topology{
			Exchanges: []messaging.Exchange{
				{Name: "a", Arguments: args{"alternate-exchange": "amq.match"}}, {Name: "b", Type: "fanout", Internal: true, AutoDelete: true},
			},
			Queues: []messaging.Queue{{Name: "q"}, {Name: "rest"}},
			Bindings: []messaging.Binding{
				{Exchange: "a", ToExchange: "b", RoutingKey: "k"}, {Exchange: "b", ToExchange: "a"},
				{Exchange: "a", Queue: "q", RoutingKey: "k"}, {Exchange: "b", Queue: "q"},
				{Exchange: "amq.match", Queue: "rest", Arguments: args{"x-match": "any", "h": "1", "present": nil}},
			},
		})
		r.ok(r.send(messaging.Message{Exchange: "a", RoutingKey: "k", Headers: map[string]string{"h": "1"}}, "a"))
		for i, headers := range []map[string]string{{"h": "1"}, {"h": "2"}, {"present": ""}} {
			r.ok(r.send(messaging.Message{Exchange: "a", Headers: headers}, fmt.Sprint(i)))
		}
		r.equal([]string{r.take("q"), r.take("rest")}, []string{"a", "02"})
		r.is(r.send(messaging.Message{Exchange: "b"}, "x"), messaging.ErrUnauthorized)
		r.ok(r.DeleteExchange("a"))
		r.ok(r.Unbind(messaging.Binding{Exchange: "b", Queue: "q", Arguments: args{}}))
		r.is(r.send(messaging.Message{Exchange: "b"}, "x"), messaging.ErrNotFound)
	})
}

func TestArgumentsAreHonouredOrRefused(t *testing.T) {
	inBubble(t, Options{}, func(r rig) {
		for name, c := range map[string]struct {
			value any
			want  error
		}{
			"x-max-priority":            {5, messaging.ErrUnsupported},
			"x-queue-type":              {"stream", messaging.ErrUnsupported},
			"x-overflow":                {"reject-publish-dlx", messaging.ErrUnsupported},
			"x-message-ttl":             {"5", messaging.ErrInvalid},
			"x-max-length":              {-1, messaging.ErrInvalid},
			"x-dead-letter-exchange":    {1, messaging.ErrInvalid},
			"x-dead-letter-routing-key": {"k", messaging.ErrInvalid},
		} {
			r.is(r.declareQueue(messaging.Queue{Name: "q", Arguments: args{name: c.value}}), c.want, name, `"q"`)
		}
		r.ok(r.declareQueue(messaging.Queue{Name: "q", Arguments: args{"x-expires": 500, "x-queue-type": "quorum", "note": true}}))
		r.ok(r.declareQueue(messaging.Queue{Name: "q", Arguments: args{"x-expires": int64(500), "x-queue-type": "quorum"}}))
		r.is(r.declareQueue(messaging.Queue{Name: "q", Arguments: args{"x-queue-type": "quorum"}}), messaging.ErrInvalid, `"q"`, "x-expires 500")
		pass(time.Second)
		r.is(r.declareQueue(messaging.Queue{Name: "q", Passive: true}), messaging.ErrNotFound)
	})
}

func TestTheRouteHookAddsQueues(t *testing.T) {
	route := func(r record.Record, add func(string)) bool {
		if r.ID() == "a" {
			add("q")
			add("q")
			add("missing")
		}
		return r.ID() == "b"
	}
	inBubble(t, Options{Route: route}, func(r rig) {
		r.ok(r.declareQueue(messaging.Queue{Name: "q"}))
		for id, want := range map[string]error{"a": nil, "b": nil, "c": messaging.ErrNoRoute} {
			m := driver.Outbound{Message: messaging.Message{Topic: "t", ID: id}}
			r.is(r.Send(Batch{Records: []record.Record{record.New(&m, "")}, Mandatory: true}), want)
		}
		r.equal(r.take("q"), "a")
	})
}

func TestASessionsStreamsShareABound(t *testing.T) {
	inBubble(t, Options{PrefetchBytes: 1500}, func(r rig) {
		var got []string
		for _, name := range []string{"1", "2", "3", "4", "5"} {
			st := r.consume(Source{Queue: name, Prefetch: 100})
			r.ok(r.send(messaging.Message{Queue: name, Body: make([]byte, 1000)}, "abc"))
			got = append(got, arrived(st))
		}
		r.equal(got, []string{"ab", "ab", "ab", "a", "a"})
	})
}
