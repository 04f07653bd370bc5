package messaging_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/memory"
)

var ctx = context.Background()

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func Example() {
	conn := must(transport.Open(ctx, "memory://"))
	defer conn.Close(ctx)

	type visit struct{ Page string }
	seen := make(chan string)
	consumer := must(conn.Consumer(ctx, messaging.ConsumerConfig{}))
	must(consumer.Subscribe(ctx, messaging.SubscriptionConfig{Topic: "users/+/visit"},
		messaging.Handle(func(_ context.Context, v visit, d *messaging.Delivery) error {
			seen <- d.Topic + " " + v.Page
			return nil
		})))

	publisher := must(conn.Publisher(ctx, messaging.PublisherConfig{}))
	check(messaging.Publish(ctx, publisher, messaging.Message{Topic: "users/7/visit"}, visit{"/pricing"}))
	fmt.Println(<-seen)
	// Output: users/7/visit /pricing
}

func ExampleBatchError() {
	conn := must(transport.Open(ctx, "memory://"))
	defer conn.Close(ctx)
	publisher := must(conn.Publisher(ctx, messaging.PublisherConfig{}))

	err := publisher.Publish(ctx, messaging.Message{Topic: "news"}, messaging.Message{Queue: "missing"})
	if batch, ok := errors.AsType[*messaging.BatchError](err); ok {
		fmt.Println(batch.Errs[0], errors.Is(batch.Errs[1], messaging.ErrNoRoute))
	}
	// Output: <nil> true
}

func ExampleRetryPolicy() {
	conn := must(transport.Open(ctx, "memory://"))
	defer conn.Close(ctx)

	succeeded := make(chan int)
	consumer := must(conn.Consumer(ctx, messaging.ConsumerConfig{}))
	must(consumer.Subscribe(ctx, messaging.SubscriptionConfig{
		Queue: "emails",
		Retry: messaging.RetryPolicy{MaxAttempts: 5, Delay: time.Millisecond},
	}, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		if d.Attempt < 3 {
			return messaging.Requeue, nil
		}
		succeeded <- d.Attempt
		return messaging.Ack, nil
	}))

	check(must(conn.Publisher(ctx, messaging.PublisherConfig{})).Publish(ctx, messaging.Message{Queue: "emails"}))
	fmt.Println("sent on attempt", <-succeeded)
	// Output: sent on attempt 3
}

func ExampleDelivery_Settle() {
	conn := must(transport.Open(ctx, "memory://"))
	defer conn.Close(ctx)

	rows := make(chan *messaging.Delivery, 2)
	consumer := must(conn.Consumer(ctx, messaging.ConsumerConfig{}))
	sub := must(consumer.Subscribe(ctx, messaging.SubscriptionConfig{Queue: "rows"},
		func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			rows <- d
			return messaging.Pending, nil
		}))
	publisher := must(conn.Publisher(ctx, messaging.PublisherConfig{}))
	check(publisher.Publish(ctx, messaging.Message{Queue: "rows"}, messaging.Message{Queue: "rows"}))

	// Write both rows in one transaction, and only then acknowledge them.
	for _, d := range []*messaging.Delivery{<-rows, <-rows} {
		check(d.Settle(messaging.Ack, nil))
	}
	fmt.Println(sub.Stats().Acked, "acknowledged")
	// Output: 2 acknowledged
}

func ExampleCall() {
	conn := must(transport.Open(ctx, "memory://"))
	defer conn.Close(ctx)

	consumer := must(conn.Consumer(ctx, messaging.ConsumerConfig{}))
	must(consumer.Subscribe(ctx, messaging.SubscriptionConfig{Queue: "square"},
		messaging.Serve(func(_ context.Context, n int, _ *messaging.Delivery) (int, error) { return n * n, nil })))

	rpc := must(conn.RPC(ctx, messaging.RPCConfig{}))
	fmt.Println(messaging.Call[int](ctx, rpc, messaging.Message{Queue: "square"}, 12))
	// Output: 144 <nil>
}

func ExampleAdmin() {
	conn := must(transport.Open(ctx, "memory://"))
	defer conn.Close(ctx)
	admin := conn.Admin()
	check(admin.Declare(ctx, messaging.Topology{Queues: []messaging.Queue{{Name: "scans"}}}))
	defer admin.DeleteQueue(ctx, "scans") //nolint:errcheck // an example
	check(must(conn.Publisher(ctx, messaging.PublisherConfig{})).Publish(ctx, messaging.Message{Queue: "scans", ID: "page-1"}))

	check(must(admin.Get(ctx, "scans")).Settle(messaging.Drop, errors.New("too blurred")))
	for _, letter := range must(admin.DeadLetters(ctx, "scans", 10)) {
		fmt.Println(letter.ID, "was", letter.Reason)
	}
	fmt.Println(must(admin.Replay(ctx, "scans")), "replayed")
	fmt.Printf("%+v\n", must(admin.Inspect(ctx, "scans")))
	// Output:
	// page-1 was too blurred
	// 1 replayed
	// {Messages:1 Consumers:0 DeadLetters:0}
}

func ExampleConnection_watch() {
	conn := must(transport.Open(ctx, "memory://"))
	defer conn.Close(ctx)

	states := make(chan bool, 4)
	stop := must(conn.Watch(ctx, messaging.RoleProducer, "station", func(online bool) { states <- online }))
	defer stop()
	fmt.Println(<-states)
	must(conn.Publisher(ctx, messaging.PublisherConfig{Name: "station"}))
	fmt.Println(<-states)
	// Output:
	// false
	// true
}

func ExampleRecorder() {
	square := messaging.Serve(func(_ context.Context, n int, _ *messaging.Delivery) (int, error) { return n * n, nil })

	recorder := new(messaging.Recorder)
	status, err := square(ctx, &messaging.Delivery{Message: messaging.Message{Body: []byte("3")}, Responder: recorder})
	fmt.Println(status, err, string(recorder.Replies()[0].Body))
	// Output: Ack <nil> 9
}
