package amqp

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	defaultExchange       = "ferry"
	defaultHeartbeat      = 10 * time.Second
	defaultConnectTimeout = 30 * time.Second
	defaultChannelMax     = 2047
	maxHeartbeat          = math.MaxUint16 * time.Second
)

// settings are a URL and the driver's options, merged and checked.
type settings struct {
	secure         bool
	hosts          []string // each host:port
	vhost          string
	login          driver.Credentials
	loginGiven     bool
	mechanism      string // in upper case; empty to choose by what was given
	exchange       string
	heartbeat      time.Duration // zero takes the broker's
	connectTimeout time.Duration
	channelMax     int

	caFile, certFile, keyFile, serverName string
}

var errUnescaped = errors.New(`its user, password or vhost has a character that must be percent-encoded: ` +
	`write @ as %40, / as %2F, ? as %3F, # as %23, % as %25 and a space as %20`)

// parseURL reads an amqp or amqps URL. net/url would not do: it takes one
// host, quotes the password in its errors, and reads some passwords as hosts.
func parseURL(raw string, opts driver.Options) (settings, error) {
	s := settings{
		vhost:          "/",
		login:          driver.Credentials{Username: "guest", Password: "guest"},
		exchange:       defaultExchange,
		heartbeat:      min(cmp.Or(opts.Heartbeat, defaultHeartbeat)+time.Second-1, maxHeartbeat).Truncate(time.Second),
		connectTimeout: cmp.Or(opts.ConnectTimeout, defaultConnectTimeout),
		channelMax:     min(cmp.Or(opts.ChannelMax, defaultChannelMax), math.MaxUint16),
	}
	err := s.read(raw)
	if err == nil {
		err = s.checkTLS(opts)
	}
	if err != nil {
		return settings{}, fmt.Errorf("%w AMQP URL: %w", messaging.ErrInvalid, err)
	}
	return s, nil
}

func (s *settings) read(raw string) error {
	scheme, rest, _ := strings.Cut(raw, "://")
	s.secure = scheme == "amqps"
	rest, query, _ := strings.Cut(rest, "?")
	authority, path, _ := strings.Cut(rest, "/")
	if strings.Contains(raw, "#") || strings.Contains(path+query, "@") || strings.Count(authority, "@") > 1 {
		return errUnescaped
	}
	if userinfo, hosts, ok := strings.Cut(authority, "@"); ok {
		authority = hosts
		if err := s.readLogin(userinfo); err != nil {
			return err
		}
	}
	for host := range strings.SplitSeq(authority, ",") {
		if host = strings.TrimSpace(host); host == "" && authority != "" {
			return errors.New("its list of hosts has an empty entry; remove the extra comma")
		}
		if err := s.addHost(host); err != nil {
			return err
		}
	}
	vhost, err := unescape(strings.TrimSuffix(path, "/"))
	if err != nil {
		return err
	}
	if s.vhost = cmp.Or(vhost, s.vhost); len(s.vhost) > maxShortString {
		return fmt.Errorf("its vhost is longer than %d bytes", maxShortString)
	}
	return s.readQuery(query)
}

func unescape(part string) (string, error) {
	text, err := url.PathUnescape(part)
	if err != nil || strings.ContainsFunc(part, unicode.IsSpace) {
		return "", errUnescaped
	}
	return text, nil
}

func (s *settings) readLogin(userinfo string) (err error) {
	user, password, hasPassword := strings.Cut(userinfo, ":")
	if s.loginGiven = userinfo != ""; !s.loginGiven {
		return nil
	}
	if s.login.Username, err = unescape(user); err == nil && hasPassword {
		s.login.Password, err = unescape(password)
	}
	return err
}

func (s *settings) addHost(entry string) error {
	host, port, _ := strings.Cut(entry, ":")
	if inner, bracketed := strings.CutPrefix(entry, "["); bracketed {
		literal, after, closed := strings.Cut(inner, "]")
		addr, err := netip.ParseAddr(strings.Replace(literal, "%25", "%", 1))
		if !closed || err != nil || after != "" && after[0] != ':' {
			return errors.New("a host in brackets must be an IPv6 address, as in [::1]:5672")
		}
		host, port = addr.String(), strings.TrimPrefix(after, ":")
	} else if strings.Contains(port, ":") {
		return errors.New("a host has several colons; put an IPv6 address in brackets, as in [::1]:5672")
	} else if strings.ContainsFunc(host, notInHostName) {
		return errors.New("a host has a character that no host name has; separate several hosts with commas")
	}
	if port == "" {
		if port = "5672"; s.secure {
			port = "5671"
		}
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return errors.New("a port is not a number from 1 to 65535; the form is amqp://user:password@host:port/vhost")
	}
	s.hosts = append(s.hosts, net.JoinHostPort(cmp.Or(host, "localhost"), port))
	return nil
}

func notInHostName(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("-._", r)
}

func (s *settings) readQuery(query string) error {
	params, err := url.ParseQuery(query)
	if err != nil {
		return errors.New("its parameters are malformed; write them as ?name=value&name=value")
	}
	for name, values := range params {
		if len(values) > 1 {
			return fmt.Errorf("the parameter %q is given more than once", name)
		}
		if err := s.set(name, values[0]); err != nil {
			return fmt.Errorf("the parameter %q %w", name, err)
		}
	}
	return nil
}

func (s *settings) set(name, value string) error {
	number, notNumber := strconv.ParseInt(value, 10, 32)
	switch name {
	case "heartbeat":
		if notNumber != nil || number > math.MaxUint16 {
			return errors.New("must be a whole number of seconds, up to 65535")
		}
		s.heartbeat = time.Duration(max(number, 0)) * time.Second
	case "connection_timeout":
		if notNumber != nil || number <= 0 {
			return errors.New("must be a whole number of milliseconds, above 0")
		}
		s.connectTimeout = time.Duration(number) * time.Millisecond
	case "channel_max":
		if notNumber != nil {
			return errors.New("must be a whole number")
		}
		s.channelMax = min(max(int(number), 1), s.channelMax)
	case "exchange":
		if value == "" || len(value) > maxShortString || strings.ContainsFunc(value, unicode.IsControl) {
			return fmt.Errorf("must name a topic exchange, in 1 to %d bytes", maxShortString)
		}
		s.exchange = value
	case "auth_mechanism":
		if s.mechanism = strings.ToUpper(value); s.mechanism != "PLAIN" && s.mechanism != "EXTERNAL" {
			return errors.New("must be plain or external")
		}
	case "cacertfile":
		s.caFile = value
	case "certfile":
		s.certFile = value
	case "keyfile":
		s.keyFile = value
	case "server_name_indication":
		s.serverName = value
	default:
		return errors.New("is unknown; the known ones are heartbeat, connection_timeout, channel_max, exchange, " +
			"auth_mechanism, cacertfile, certfile, keyfile and server_name_indication")
	}
	return nil
}

func (s *settings) checkTLS(opts driver.Options) error {
	wantsTLS := opts.TLS != nil || s.mechanism == "EXTERNAL" || cmp.Or(s.caFile, s.certFile, s.keyFile, s.serverName) != ""
	switch {
	case wantsTLS && !s.secure:
		return errors.New("there are TLS settings, but amqp:// does not use TLS; write amqps://")
	case (s.certFile == "") != (s.keyFile == ""):
		return errors.New("certfile and keyfile must be given together")
	}
	return nil
}

// address is the URL without its credentials and parameters.
func (s *settings) address() string {
	scheme, path := "amqp://", ""
	if s.secure {
		scheme = "amqps://"
	}
	if s.vhost != "/" {
		path = "/" + url.PathEscape(s.vhost)
	}
	return scheme + strings.Join(s.hosts, ",") + path
}
