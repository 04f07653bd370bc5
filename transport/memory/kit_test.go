package memory_test

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/memory"
)

// A kit is a test's broker, with a publisher and a subscription to "jobs".
type kit struct {
	*memory.Broker
	conn      messaging.Connection
	publisher messaging.Publisher
	handled   atomic.Int64
}

var job = messaging.Message{Queue: "jobs", Body: []byte("work")}

func withKit(t *testing.T, retry messaging.RetryPolicy, handle messaging.Handler, f func(t *testing.T, k *kit)) {
	synctest.Test(t, func(t *testing.T) {
		k, ctx := &kit{}, t.Context()
		k.conn, k.Broker = memory.Open(t)
		k.publisher = must(k.conn.Publisher(ctx, messaging.PublisherConfig{}))
		must(must(k.conn.Consumer(ctx, messaging.ConsumerConfig{})).Subscribe(ctx, messaging.SubscriptionConfig{Queue: "jobs", Retry: retry},
			func(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
				defer k.handled.Add(1)
				return handle(ctx, d)
			}))
		f(t, k)
	})
}

func slowAck(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
	time.Sleep(time.Millisecond)
	return messaging.Ack, nil
}

func (k *kit) expect(t *testing.T, published, handled int) {
	t.Helper()
	check(t, k.Wait(t.Context()))
	if len(k.Published()) != published || k.handled.Load() != int64(handled) {
		t.Errorf("%d published and %d handled, want %d and %d", len(k.Published()), k.handled.Load(), published, handled)
	}
}

func TestWaitLastsThroughATenMinuteRetrySchedule(t *testing.T) {
	fail := func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
		return messaging.Requeue, errors.New("no database")
	}
	withKit(t, messaging.RetryPolicy{MaxAttempts: 11, Delay: time.Minute, Backoff: 1}, fail, func(t *testing.T, k *kit) {
		start := time.Now()
		check(t, k.publisher.Publish(t.Context(), job))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := k.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), `"jobs" (0 ready, 0 unsettled, 1 to be retried)`) {
			t.Errorf("a short Wait: %v", err)
		}
		k.expect(t, 1, 11)
		dead := k.DeadLetters()
		if time.Since(start) != 10*time.Minute || len(dead) != 1 || dead[0].Attempts != 11 || !strings.Contains(dead[0].Reason, "no database") {
			t.Errorf("after %v the dead letters are %+v", time.Since(start), dead)
		}
	})
}

func TestWaitIgnoresAQueueThatNobodyConsumes(t *testing.T) {
	withKit(t, messaging.RetryPolicy{}, slowAck, func(t *testing.T, k *kit) {
		check(t, k.conn.Admin().Declare(t.Context(), messaging.Topology{Queues: []messaging.Queue{{Name: "outbox"}}}))
		check(t, k.publisher.Publish(t.Context(), job, messaging.Message{Queue: "outbox"}, messaging.Message{Topic: "unheard"}))
		k.expect(t, 3, 1)
	})
}

func TestWaitLastsThroughAnOutage(t *testing.T) {
	withKit(t, messaging.RetryPolicy{}, slowAck, func(t *testing.T, k *kit) {
		start := time.Now()
		check(t, k.publisher.Publish(t.Context(), job))
		synctest.Wait() // the handler is running
		k.Down()
		time.AfterFunc(time.Hour, k.Restore)
		if k.expect(t, 1, 2); time.Since(start) < time.Hour {
			t.Errorf("Wait returned after %v", time.Since(start))
		}
		k.Cut()
		check(t, k.publisher.Publish(t.Context(), job))
		k.expect(t, 2, 3)
	})
}

func TestBlockHoldsPublishes(t *testing.T) {
	withKit(t, messaging.RetryPolicy{}, slowAck, func(t *testing.T, k *kit) {
		k.Block()
		if err := k.publisher.Publish(t.Context(), job); !errors.Is(err, messaging.ErrBlocked) || !errors.Is(k.conn.Health(), messaging.ErrBlocked) {
			t.Errorf("Publish: %v; Health: %v", err, k.conn.Health())
		}
		time.AfterFunc(time.Second, k.Unblock)
		check(t, k.publisher.Publish(t.Context(), job, job))
		k.expect(t, 2, 2)
	})
}

func TestRefusalsAndDuplicates(t *testing.T) {
	withKit(t, messaging.RetryPolicy{}, slowAck, func(t *testing.T, k *kit) {
		k.RefuseNext(messaging.ErrUnauthorized)
		failures, _ := errors.AsType[*messaging.BatchError](k.publisher.Publish(t.Context(), job, job))
		if failures == nil || !errors.Is(failures.Errs[0], messaging.ErrUnauthorized) || failures.Errs[1] != nil {
			t.Errorf("got %v", failures)
		}
		k.expect(t, 1, 1)
		k.RefuseNext(messaging.ErrUnconfirmed)
		k.DuplicateNext()
		check(t, k.publisher.Publish(t.Context(), job))
		k.expect(t, 2, 3)
	})
}

func TestNativeIsCopiedOrRefused(t *testing.T) {
	type table map[string]any
	scribble := func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		d.Native.(table)["list"].([]any)[0].([]byte)[0] = 9
		return messaging.Drop, nil
	}
	withKit(t, messaging.RetryPolicy{}, scribble, func(t *testing.T, k *kit) {
		m, sample := job, func() table { return table{"list": []any{[]byte{1}, nil, table{"n": int8(0)}}} }
		native := sample()
		m.Native = native
		check(t, k.publisher.Publish(t.Context(), m))
		clear(native)
		if k.expect(t, 1, 1); !reflect.DeepEqual(k.DeadLetters()[0].Native, sample()) {
			t.Errorf("the dead letter has %#v", k.DeadLetters()[0].Native)
		}
		native["self"] = native
		for _, c := range []struct {
			native any
			want   error
		}{{7, messaging.ErrUnsupported}, {map[int]int{}, messaging.ErrUnsupported}, {native, messaging.ErrInvalid}, {table{"p": new(int)}, messaging.ErrInvalid}} {
			m.Native = c.native
			if err := k.publisher.Publish(t.Context(), m); !errors.Is(err, c.want) {
				t.Errorf("a %T: %v, want %v", c.native, err, c.want)
			}
		}
	})
}

func TestURLs(t *testing.T) {
	ctx := t.Context()
	for url, mention := range map[string]string{"memory://a?size=secret": `"size"`, "memory://me:secret@a": "no user"} {
		_, err := transport.Open(ctx, url)
		if !errors.Is(err, messaging.ErrInvalid) || !strings.Contains(err.Error(), mention) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: %v", url, err)
		}
	}
	first := must(transport.Open(ctx, "memory://shared"))
	check(t, first.Admin().Declare(ctx, messaging.Topology{Queues: []messaging.Queue{{Name: "q"}}}))
	check(t, first.Close(ctx))
	for url, want := range map[string]error{"MEMORY://shared/": nil, "memory://": messaging.ErrNotFound, "memory://Shared": messaging.ErrNotFound} {
		conn := must(transport.Open(ctx, url))
		if _, err := conn.Admin().Inspect(ctx, "q"); !errors.Is(err, want) {
			t.Errorf("%q: %v, want %v", url, err, want)
		}
		check(t, conn.Close(ctx))
	}
}

func acknowledge(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
	return messaging.Ack, nil
}

func TestStatsAndEventsAreCompleteAfterWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := memory.NewBroker()
		defer b.Close()
		ctx := t.Context()
		var reported atomic.Int64
		conn := must(transport.Config{URL: b.URL(), OnEvent: func(e messaging.Event) {
			if e.Kind == messaging.EventDeadLettered {
				reported.Add(1)
			}
		}}.Open(ctx))
		defer conn.Close(ctx)
		sub := must(must(conn.Consumer(ctx, messaging.ConsumerConfig{})).Subscribe(ctx, messaging.SubscriptionConfig{Queue: "q"},
			func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
				return messaging.Drop, nil
			}))
		publisher := must(conn.Publisher(ctx, messaging.PublisherConfig{}))
		for n := 1; n <= 1000; n++ {
			check(t, publisher.Publish(ctx, messaging.Message{Queue: "q"}))
			check(t, b.Wait(ctx))
			if got := sub.Stats(); got != (messaging.Stats{Delivered: n, DeadLettered: n}) || reported.Load() != int64(n) {
				t.Fatalf("after %d messages: %+v, and %d events", n, got, reported.Load())
			}
		}
	})
}

func TestWaitForgetsASubscriptionThatEndsDuringAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, b := memory.Open(t)
		ctx := t.Context()
		sub := must(must(conn.Consumer(ctx, messaging.ConsumerConfig{})).Subscribe(ctx, messaging.SubscriptionConfig{Queue: "q"}, acknowledge))
		b.Down()
		check(t, sub.Close(ctx))
		b.Restore()
		check(t, must(conn.Publisher(ctx, messaging.PublisherConfig{})).Publish(ctx, messaging.Message{Queue: "q"}))
		check(t, b.Wait(ctx))
	})
}

func TestWaitOutlastsTheCrashOfOneConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, b := memory.Open(t)
		ctx, cfg := t.Context(), transport.Config{URL: b.URL(), OnEvent: func(messaging.Event) {}}
		connector, network, err := memory.Dial(cfg)
		check(t, err)
		worker := must(cfg.OpenConnector(ctx, connector))
		defer worker.Close(ctx)
		sub := must(must(worker.Consumer(ctx, messaging.ConsumerConfig{})).Subscribe(ctx, messaging.SubscriptionConfig{Queue: "q"}, acknowledge))
		network.Cut()
		check(t, must(conn.Publisher(ctx, messaging.PublisherConfig{})).Publish(ctx, messaging.Message{Queue: "q"}))
		if check(t, b.Wait(ctx)); sub.Stats().Acked != 1 {
			t.Error("Wait returned before the message was handled")
		}
	})
}
