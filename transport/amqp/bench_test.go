package amqp_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/uuid"
	"github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/amqp"
)

const benchPrefetch = 512

var benchBody = make([]byte, 256)

// share does b.N units of work on some goroutines, up to batch at a time.
func share(b *testing.B, goroutines, batch int, do func(n int) error) {
	var left atomic.Int64
	left.Store(int64(b.N))
	var group errgroup.Group
	b.ReportAllocs()
	b.ResetTimer()
	for range goroutines {
		group.Go(func() error {
			for {
				n := min(batch, int(left.Add(int64(-batch)))+batch)
				if n <= 0 {
					return nil
				}
				if err := do(n); err != nil {
					return err
				}
			}
		})
	}
	check(b, group.Wait())
}

func reportRate(b *testing.B) {
	b.StopTimer()
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
}

// BenchmarkQueue times confirmed, acknowledged messages through a quorum queue,
// from the first publish to the last delivery.
func BenchmarkQueue(b *testing.B) {
	for _, load := range []struct{ publishers, batch int }{{1, 1}, {64, 1}, {4, 500}} {
		name := fmt.Sprintf("publishers=%d/batch=%d/", load.publishers, load.batch)
		b.Run(name+"ferry", func(b *testing.B) {
			c := connect(b, rabbittest.Shared(b).Vhost(b).URL())
			var handled sync.WaitGroup
			handled.Add(b.N)
			c.handle(subConfig{Queue: "q", Prefetch: benchPrefetch}, func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
				handled.Done()
				return messaging.Ack, nil
			})
			msgs, ctx := slices.Repeat([]message{{Queue: "q", Body: benchBody}}, load.batch), b.Context()
			share(b, load.publishers, load.batch, func(n int) error { return c.pub.Publish(ctx, msgs[:n]...) })
			handled.Wait()
			reportRate(b)
		})
		b.Run(name+"amqp091", func(b *testing.B) {
			url := rabbittest.Shared(b).Vhost(b).URL()
			in, out := rawChannel(b, url), rawChannel(b, url)
			declareRaw(b, in, "q", true, amqp.Table{"x-queue-type": "quorum"})
			check(b, in.Qos(benchPrefetch, 0, false))
			deliveries, err := in.Consume("q", "", false, false, false, false, nil)
			check(b, err)
			var consumer sync.WaitGroup
			consumer.Go(func() {
				for range b.N {
					_ = (<-deliveries).Ack(false)
				}
			})
			share(b, load.publishers, load.batch, func(n int) (err error) {
				confirms := make([]*amqp091.DeferredConfirmation, n)
				for i := range confirms {
					p := amqp091.Publishing{Body: benchBody, DeliveryMode: amqp091.Persistent, MessageId: uuid.NewString()}
					if confirms[i], err = out.PublishWithDeferredConfirm("", "q", true, false, p); err != nil {
						return err
					}
				}
				for _, confirm := range confirms {
					if !confirm.Wait() {
						return errors.New("not confirmed")
					}
				}
				return nil
			})
			consumer.Wait()
			reportRate(b)
		})
	}
}

// BenchmarkRPC times calls through a transient classic queue. Plain amqp091-go
// neither confirms nor acknowledges; its safe form does both, and lets requests
// expire, as Ferry does.
func BenchmarkRPC(b *testing.B) {
	for _, callers := range []int{1, 64} {
		b.Run(fmt.Sprintf("callers=%d/ferry", callers), func(b *testing.B) {
			url := rabbittest.Shared(b).Vhost(b).URL()
			connect(b, url).handle(subConfig{Queue: "q", Prefetch: benchPrefetch, Topology: messaging.Topology{
				Queues: []messaging.Queue{{Name: "q", Exclusive: true}},
			}}, echo)
			ctx := b.Context()
			rpc, err := connect(b, url).RPC(ctx, messaging.RPCConfig{})
			check(b, err)
			share(b, callers, 1, func(int) error {
				_, err := rpc.Call(ctx, message{Queue: "q", Body: benchBody})
				return err
			})
			reportRate(b)
		})
		b.Run(fmt.Sprintf("callers=%d/amqp091", callers), func(b *testing.B) { benchPlainRPC(b, callers, false) })
		b.Run(fmt.Sprintf("callers=%d/amqp091-safe", callers), func(b *testing.B) { benchPlainRPC(b, callers, true) })
	}
}

func benchPlainRPC(b *testing.B, callers int, safe bool) {
	url := rabbittest.Shared(b).Vhost(b).URL()
	servePlain(b, url, "q", !safe, func(ch *amqp091.Channel, d *amqp091.Delivery) {
		_ = ch.Publish("", d.ReplyTo, false, false, amqp091.Publishing{Body: d.Body, CorrelationId: d.CorrelationId})
		if safe {
			_ = d.Ack(false)
		}
	})
	var calls sync.Map
	ch := servePlain(b, url, "replies", true, func(_ *amqp091.Channel, d *amqp091.Delivery) {
		done, _ := calls.LoadAndDelete(d.CorrelationId)
		close(done.(chan struct{}))
	})
	if safe {
		check(b, ch.Confirm(false))
	}
	var ids atomic.Int64
	share(b, callers, 1, func(int) error {
		id, done := strconv.FormatInt(ids.Add(1), 10), make(chan struct{})
		calls.Store(id, done)
		request := amqp091.Publishing{Body: benchBody, CorrelationId: id, ReplyTo: "replies"}
		if safe {
			request.Expiration = "30000"
		}
		confirm, err := ch.PublishWithDeferredConfirm("", "q", safe, false, request)
		if err != nil {
			return err
		}
		if safe && !confirm.Wait() {
			return errors.New("not confirmed")
		}
		<-done
		return nil
	})
	reportRate(b)
}

// servePlain consumes a new exclusive queue.
func servePlain(b *testing.B, url, queue string, autoAck bool, handle func(*amqp091.Channel, *amqp091.Delivery)) *amqp091.Channel {
	conn, err := amqp091.Dial(url)
	check(b, err)
	var server sync.WaitGroup
	b.Cleanup(func() {
		_ = conn.Close()
		server.Wait()
	})
	ch, err := conn.Channel()
	check(b, err)
	_, err = ch.QueueDeclare(queue, false, false, true, false, nil)
	check(b, err)
	deliveries, err := ch.Consume(queue, "", autoAck, false, false, false, nil)
	check(b, err)
	server.Go(func() {
		for d := range deliveries {
			handle(ch, &d)
		}
	})
	return ch
}
