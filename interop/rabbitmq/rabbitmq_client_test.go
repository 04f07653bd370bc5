//go:build interop

package rabbitmq

import (
	"bytes"
	"context"
	"testing"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/amqp"
)

const rabbitmqClient = "rabbitmq-client.js"

// bodies are those in rabbitmq-client.js: on the wire, and as it describes them.
var bodies = []struct {
	contentType string
	wire        []byte
	described   string
}{
	{"text/plain", []byte("héllo, wörld"), "string héllo, wörld"},
	{"application/json", []byte(`{"id":7,"tags":["a","b"]}`), `json {"id":7,"tags":["a","b"]}`},
	{"", []byte{0, 255, 128, 10}, "binary 00ff800a"},
}

var events = []messaging.Exchange{{Name: "events", Type: "topic"}}

// routes are the two ways to share a topic exchange, by the exchange's name.
var routes = map[string]struct {
	address      messaging.Message
	subscription messaging.SubscriptionConfig
}{
	"ferry": {messaging.Message{Topic: "users/visit"}, messaging.SubscriptionConfig{Topic: "users/+"}},
	"events": {
		messaging.Message{Exchange: "events", RoutingKey: "users.visit"},
		messaging.SubscriptionConfig{Queue: "visits", Topology: messaging.Topology{
			Exchanges: events,
			Queues:    []messaging.Queue{{Name: "visits"}},
			Bindings:  []messaging.Binding{{Exchange: "events", Queue: "visits", RoutingKey: "users.*"}},
		}},
	},
}

func TestEventsFromRabbitMQClient(t *testing.T) {
	for exchange, route := range routes {
		t.Run(exchange, func(t *testing.T) {
			r := newRig(t)
			got := make(chan messaging.Message, len(bodies))
			r.subscribe(route.subscription, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
				got <- d.Message
				return messaging.Ack, nil
			})
			r.start(rabbitmqClient, "publish", exchange).finish()
			for _, want := range bodies {
				m, address := receive(r, got), route.address
				if !bytes.Equal(m.Body, want.wire) || m.ContentType != want.contentType {
					t.Errorf("got %q as %q, want %q as %q", m.Body, m.ContentType, want.wire, want.contentType)
				}
				if m.Topic != address.Topic || m.Exchange != address.Exchange || m.RoutingKey != address.RoutingKey {
					t.Errorf("got %+v, want the address %+v", m, address)
				}
				if typed, _ := m.Native.(amqp.Table); m.Headers["source"] != "node" || typed["visits"] != int8(3) {
					t.Errorf("got the headers %v and %#v", m.Headers, m.Native)
				}
			}
		})
	}
}

func TestEventsToRabbitMQClient(t *testing.T) {
	for exchange, route := range routes {
		t.Run(exchange, func(t *testing.T) {
			r := newRig(t)
			subscriber := r.start(rabbitmqClient, "subscribe", exchange)
			subscriber.expect("ready")
			publisher, err := r.Publisher(r.ctx, messaging.PublisherConfig{Topology: messaging.Topology{Exchanges: events}})
			check(t, err)
			for _, body := range bodies {
				m := route.address
				m.Body, m.ContentType, m.Headers = body.wire, body.contentType, map[string]string{"source": "go"}
				check(t, publisher.Publish(r.ctx, m))
				subscriber.expect("users.visit go " + body.described)
			}
			subscriber.finish()
		})
	}
}

// Its client takes replies by direct reply-to.
func TestRabbitMQClientCallsOurServer(t *testing.T) {
	r := newRig(t)
	r.subscribe(messaging.SubscriptionConfig{Queue: "echo", Concurrency: len(bodies)},
		func(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			err := d.Reply(ctx, messaging.Message{Body: d.Body, ContentType: d.ContentType})
			if err != nil {
				t.Errorf("Reply: %v", err)
			}
			return messaging.Ack, err
		})
	caller := r.start(rabbitmqClient, "call", "echo")
	for _, body := range bodies {
		caller.expect(body.described)
	}
	caller.finish()
}

func TestWeCallRabbitMQClientServer(t *testing.T) {
	r := newRig(t)
	server := r.start(rabbitmqClient, "serve", "echo")
	server.expect("ready")
	rpc, err := r.RPC(r.ctx, messaging.RPCConfig{})
	check(t, err)
	for _, body := range bodies {
		reply, err := rpc.Call(r.ctx, messaging.Message{Queue: "echo", Body: body.wire, ContentType: body.contentType})
		check(t, err)
		if !bytes.Equal(reply.Body, body.wire) || reply.ContentType != body.contentType {
			t.Errorf("got %q as %q, want %q as %q", reply.Body, reply.ContentType, body.wire, body.contentType)
		}
	}
	server.finish()
}
