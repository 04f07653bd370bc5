package compat

import (
	"bytes"
	"context"
	"strings"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// The server tells a producer's subscribers when it registers and when it
// goes, but never its present state. So a watch subscribes to probeEvent, and a
// Ferry publisher that hears of that registers again.
//
// Of the publishers that share a name, the server knows only the last to
// register. One that is displaced registers again a little later, and a watch
// allows time for that before it reports the name offline.
const (
	probeEvent      = "ferry-watch"
	probeWait       = 2 * time.Second
	reannounceAfter = 2 * time.Second
	offlineAfter    = reannounceAfter + probeWait
	// reprobeEvery renews the subscription, which the server drops when it
	// forgets a producer.
	reprobeEvery = 5 * time.Second
)

// announcer is the handler of a socket that holds a producer's name.
func announcer(announcement []byte) handler {
	return func(s *socket, name string, arg []byte, _ [][]byte) {
		switch {
		case name == "ERROR":
			s.link.spawn(func() {
				select {
				case <-time.After(reannounceAfter):
					s.post(announcement)
				case <-s.life.Done():
				}
			})
		case strings.HasPrefix(name, "SUBSCRIBE-TO-") && bytes.Contains(memberOf(arg, "events"), []byte(probeEvent+`"`)):
			s.post(announcement)
		}
	}
}

func (l *link) Watch(ctx context.Context, role messaging.Role, name string, f func(online bool)) (func(), error) {
	if role != messaging.RoleProducer {
		return nil, unsupported("watching a consumer", "watch a producer, or "+useOurServer)
	}
	news := make(chan bool, 1) // the latest only
	s, err := l.open(ctx, func(s *socket, event string, arg []byte, _ [][]byte) {
		if online := event == "CONNECT-"+s.id; (online || event == "DISCONNECT-"+s.id) && textOf(arg, "producer") == name {
			select {
			case <-news:
			default:
			}
			news <- online
		}
	})
	if err != nil {
		return nil, err
	}
	// Named by its socket, since the server lets no other consumer unsubscribe.
	probe := event("SUBSCRIBE", subscription{Event: probeEvent, Producer: name, Consumer: s.id, ConsumerID: s.id})
	online, err := presentState(ctx, s, probe, news)
	if err != nil {
		s.discard()
		return nil, l.blame(ctx, err)
	}
	f(online)
	s.adopt()
	if !l.spawn(func() { follow(s, probe, news, online, f) }) {
		return nil, driver.ErrLinkDown
	}
	return func() {
		s.post(event("UNSUBSCRIBE", sio.Key(name, probeEvent)))
		s.sayGoodbye()
	}, nil
}

func presentState(ctx context.Context, s *socket, probe []byte, news <-chan bool) (online bool, err error) {
	if err := s.ask(ctx, probe); err != nil {
		return false, err
	}
	select {
	case online = <-news:
	case <-time.After(probeWait):
	case <-s.life.Done():
		err = context.Cause(s.life)
	case <-ctx.Done():
		err = ctx.Err()
	}
	return online, err
}

// follow reports a name's changes until s ends.
func follow(s *socket, probe []byte, news <-chan bool, online bool, f func(online bool)) {
	reprobe := time.NewTicker(reprobeEvery)
	defer reprobe.Stop()
	var gone <-chan time.Time
	for {
		select {
		case online = <-news:
			if gone = nil; online {
				f(true)
			} else {
				gone = time.After(offlineAfter)
			}
		case <-gone:
			f(false)
		case <-reprobe.C:
			if !online {
				s.post(probe)
			}
		case <-s.life.Done():
			return
		}
	}
}
