// Rpc runs a server and a client on separate connections, and shows a result,
// an error with a code, and a call that reaches no server.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/all"
)

const topic = "example/math/divide"

type division struct{ A, B float64 }

func divide(_ context.Context, d division, _ *messaging.Delivery) (float64, error) {
	if d.B == 0 {
		return 0, &messaging.RemoteError{Code: "zero_divisor", Message: "cannot divide by zero"}
	}
	return d.A / d.B, nil
}

func main() {
	if err := run(context.Background(), cmp.Or(os.Getenv("FERRY_URL"), "memory://"), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url string, out io.Writer) error {
	server, err := transport.Open(ctx, url)
	if err != nil {
		return err
	}
	defer server.Close(ctx)
	if err := serve(ctx, server); err != nil {
		return err
	}
	client, err := transport.Open(ctx, url)
	if err != nil {
		return err
	}
	defer client.Close(ctx)
	return call(ctx, client, out)
}

// serve answers calls until conn closes. Replicas would share a Group or a Queue.
func serve(ctx context.Context, conn messaging.Connection) error {
	consumer, err := conn.Consumer(ctx, messaging.ConsumerConfig{})
	if err != nil {
		return err
	}
	_, err = consumer.Subscribe(ctx, messaging.SubscriptionConfig{Topic: topic, Concurrency: 8}, messaging.Serve(divide))
	return err
}

func call(ctx context.Context, conn messaging.Connection, out io.Writer) error {
	rpc, err := conn.RPC(ctx, messaging.RPCConfig{Timeout: 10 * time.Second})
	if err != nil {
		return err
	}
	for _, c := range []struct {
		topic string
		division
	}{{topic, division{1, 4}}, {topic, division{1, 0}}, {"example/math/typo", division{1, 4}}} {
		quotient, err := messaging.Call[float64](ctx, rpc, messaging.Message{Topic: c.topic}, c.division)
		var remote *messaging.RemoteError
		switch {
		case err == nil:
			fmt.Fprintf(out, "%v / %v = %v\n", c.A, c.B, quotient)
		case errors.As(err, &remote):
			fmt.Fprintf(out, "%v / %v failed with code %s\n", c.A, c.B, remote.Code)
		case errors.Is(err, messaging.ErrNoRoute):
			fmt.Fprintf(out, "nobody serves %s\n", c.topic)
		default:
			return err
		}
	}
	return nil
}
