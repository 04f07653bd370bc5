package server

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
)

// One listing stops at whichever of these it reaches first.
const (
	defaultListed  = 1000
	maxListed      = 10_000
	maxListedBytes = 16 << 20
)

var errBadLimit = refuse(http.StatusBadRequest, "limit must be a number from 1 to %d", maxListed)

// idPrefix begins the msgId of each message in a queue. The message's ID
// follows, so each queue's copy has an id of its own that leads back to it.
func idPrefix(queue string) string { return "msg-" + hashOf(queue)[:idDigits] + "-" }

// msgID escapes the message's ID, which may hold bytes that JSON cannot.
func msgID(prefix string, rec record.Record) string { return prefix + url.PathEscape(rec.ID()) }

const (
	idDigits    = 16
	idPrefixLen = len("msg-") + idDigits + len("-")
)

// deadLetters lists a realm's dead letters, from both kinds of client.
func (s *Server) deadLetters(name string, limit int) (object, error) {
	if limit < 0 || limit > maxListed {
		return nil, errBadLimit
	}
	limit = cmp.Or(limit, defaultListed)
	entries, total, size := []object{}, 0, 0
	r := s.findRealm(name)
	if r == nil {
		if p := s.auth.policy.Load(); p.enabled {
			if _, ok := p.realms[name]; !ok {
				return nil, errNoRealm(http.StatusNotFound, name)
			}
		}
		return object{"realm": name, "entries": entries, "total": 0}, nil
	}
	for _, q := range r.broker.Queues() {
		if total += q.DeadLetters; q.DeadLetters == 0 || len(entries) == limit || size >= maxListedBytes {
			continue
		}
		key, consumer := r.registry.describe(q.Name)
		err := r.session.ScanDeadLetters(context.Background(), q.Name, limit-len(entries), func(page []broker.DeadLetter) error {
			for _, d := range page {
				entries = append(entries, s.describeDeadLetter(r.name, q.Name, key, consumer, d))
				if size += len(d.Record); size >= maxListedBytes {
					return errTooBig
				}
			}
			return nil
		})
		// The queue may have gone, or be exclusive to its connection.
		if err != nil && !errors.Is(err, errTooBig) && !errors.Is(err, messaging.ErrNotFound) && !errors.Is(err, messaging.ErrNameTaken) {
			return nil, err
		}
	}
	return object{"realm": name, "entries": entries, "total": total}, nil
}

func (s *Server) describeDeadLetter(realm, queue, key, consumer string, d broker.DeadLetter) object {
	route := d.Record.Route()
	envelope, _ := (&message{Record: d.Record}).appendEnvelope(nil, tracking{}, s.limits.MaxJSONDepth, false)
	entry := object{
		"id": msgID(idPrefix(queue), d.Record), "realm": realm, "queue": queue,
		"event": cmp.Or(key, route.Address), "consumer": cmp.Or(consumer, queue), "producer": producerOf(route),
		"message": json.RawMessage(envelope),
		"reason":  d.Reason, "attempts": d.Attempts, "dead_lettered_at": isoTime(d.At),
		"created_at": createdAt(d.Record), "expires_at": nil,
	}
	if expires := d.Record.Expires(); expires != 0 {
		entry["expires_at"] = time.Unix(0, expires).UnixMilli()
	}
	return entry
}

// createdAt is nil for a message that does not say.
func createdAt(rec record.Record) *isoTime {
	if at := (broker.DeadLetter{Record: rec}).Decode().Timestamp; !at.IsZero() {
		return new(isoTime(at))
	}
	return nil
}

func (s *Server) replayDeadLetter(_ signer, cmd command) (object, error) {
	id, n, err := s.removeDeadLetter(cmd, (*broker.Session).Replay)
	if err == nil && n == 0 {
		err = refuse(http.StatusNotFound, "No such dead letter in realm '%.255s'", cmd.realm())
	}
	return object{"msg_id": id, "new_msg_id": id}, err
}

func (s *Server) discardDeadLetter(_ signer, cmd command) (object, error) {
	id, n, err := s.removeDeadLetter(cmd, (*broker.Session).Discard)
	return object{"msg_id": id, "discarded": n}, err
}

func (s *Server) removeDeadLetter(cmd command, remove func(*broker.Session, context.Context, string, ...string) (int, error)) (id string, n int, err error) {
	if id = cmp.Or(cmd.MsgID, cmd.MsgIDCamel, cmd.ID); id == "" {
		return "", 0, refuse(http.StatusBadRequest, "%s needs msg_id", cmd.Command)
	}
	r := s.findRealm(cmd.realm())
	if r == nil {
		return id, 0, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for _, q := range r.broker.Queues() {
		if q.DeadLetters == 0 {
			continue
		}
		if escaped, ok := strings.CutPrefix(id, idPrefix(q.Name)); ok {
			messageID, malformed := url.PathUnescape(escaped)
			if malformed != nil {
				break
			}
			if n, err = remove(r.session, ctx, q.Name, messageID); err == nil {
				err = r.broker.Sync(ctx)
			}
			break
		}
	}
	return id, n, err
}
